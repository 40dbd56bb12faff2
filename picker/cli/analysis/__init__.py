"""The commands over `picker.analysis`: their flags, and what they print."""
