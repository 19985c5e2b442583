"""The two kinds of mistake that the engine names."""


class ShapeError(TypeError, ValueError):
    """Shapes don't fit. JAX calls that a TypeError and NumPy a ValueError, so this is both."""


class TracedValueError(TypeError):
    """Python asked for the data of a value that is being traced or differentiated."""
