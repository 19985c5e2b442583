"""Checkpoints: a tree of arrays in one safetensors file.

Start with `trees`, which has `save` and `load`. They stand on `nodes` (walking a tree), `layout`
(the format), `files` (reading and writing it) and `matching`. `objects` restores Variables, and
`copies` keeps those of replicas. `atomic` replaces a file whole, `filetypes` tells what a file is,
and `importers` reads those of other frameworks.
"""

from refnn.checkpoint.importers.haiku import load_haiku
from refnn.checkpoint.importers.keras import load_keras
from refnn.checkpoint.importers.trax import load_trax
from refnn.checkpoint.objects import Checkpoint
from refnn.checkpoint.trees import load, save

__all__ = ["Checkpoint", "load", "load_haiku", "load_keras", "load_trax", "save"]
