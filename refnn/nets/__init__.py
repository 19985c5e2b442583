"""Whole networks, built from the layers."""

from refnn.nets.mlp import MLP

__all__ = ["MLP"]
