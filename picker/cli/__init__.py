"""The `picker` command."""
