"""The one error that commands turn into a single line and exit status 2."""


class InputError(ValueError):
    """The user's input or setup is wrong. The message names the cause and, if it can, the fix."""
