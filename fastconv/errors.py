"""The exceptions that fastconv raises for invalid input."""


class FastconvError(ValueError):
    """Invalid input. The message names the cause, and the commands print it without a traceback."""


class ShapeError(FastconvError):
    """A layer or an array has an incompatible shape."""


class LimitError(FastconvError):
    """Input that exceeds a documented limit."""
