"""The package's exceptions."""


class Error(RuntimeError):
    """A model could not be read or run. The message names the place and the cause."""

    __module__ = "flowg"


class InputError(Error, ValueError):
    """An argument has a wrong name, type, shape or value. The message says what was expected."""

    __module__ = "flowg"
