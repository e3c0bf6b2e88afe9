"""Errors that every role may raise."""


class InputError(ValueError):
    """The user asked for something that cannot work. The message is all they need to see."""
