"""The errors that a kernel raises for an invalid argument, from Python or from compiled code.

An overload that detects an error in the types returns an implementation that raises at run time, which gives a plain
message in place of Numba's TypingError. Its `raise` is under a condition that always holds, so that the unreachable
`return` after it gives the function a return type.
"""

from fastconv.errors import FastconvError, ShapeError


class ArgumentError(FastconvError):
    """Takes a format string and its values separately, because compiled code cannot format text."""

    def __init__(self, message: str, *values: object) -> None:
        super().__init__(message.format(*values) if values else message)


class ArgumentShapeError(ArgumentError, ShapeError):
    pass
