"""Checkpoints: a tree of arrays in one safetensors file.

Start with `trees`, which has `save` and `load`. They stand on `nodes` (walking a tree), `layout`
(the format), `files` (reading and writing it) and `matching`. `objects` restores Variables.
"""

from refnn.checkpoint.objects import Checkpoint
from refnn.checkpoint.trees import load, save

__all__ = ["Checkpoint", "load", "save"]
