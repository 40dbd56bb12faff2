"""The decision log and fleet snapshots."""
