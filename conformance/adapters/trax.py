"""Trax's layers, on today's JAX. Importing this puts stand-ins for TensorFlow in `sys.modules`."""

from pathlib import Path

import jax

from refnn.conformance.adapters import Adapter
from refnn.conformance.adapters.naming import installed, renamed
from refnn.conformance.recording.trax_alone import load_layers

adapter = Adapter(
    "trax",
    {"tl": load_layers(), "jax": renamed(jax, make_program=jax.make_jaxpr), "jnp": jax.numpy},
    chapters=("stack", "reversible", "stack_layers"),
    versions=installed("trax", "jax", "jaxlib"),
    ignored_warnings=(
        "ignore:Explicitly requested dtype",  # int64, for BatchNorm's count
        "ignore:overflow encountered in cast",  # -1e9, for a mask in float16
        "ignore:GzipFile was opened for writing",
    ),
    known=Path(__file__).with_suffix(".toml"),
)
