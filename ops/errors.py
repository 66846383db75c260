"""The exception for invalid user input."""


class InputError(ValueError):
    """An invalid file or argument. The message names the input, the cause and, where possible, the fix."""
