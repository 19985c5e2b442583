"""The default backend."""

from refnn.backends.reference import ReferenceBackend


class CpuBackend(ReferenceBackend):
    """Tuned NumPy."""

    name = "cpu"
