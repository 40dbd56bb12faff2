"""The routing decision, without I/O: time and randomness are passed in."""
