"""Layers: each is a formula, the shapes of its parameters, and a short forward pass.

    basic.py       Linear, Sequential and dropout
    averages.py    ExponentialMovingAverage
    batch_norm.py  BatchNorm
    formats.py     where a data format such as "NCHW" has its channels

A layer makes its parameters when it is first called, in the sizes and the dtype of its input.
"""

from refnn.layers.averages import ExponentialMovingAverage
from refnn.layers.basic import Linear, Sequential, dropout
from refnn.layers.batch_norm import BatchNorm

__all__ = ["BatchNorm", "ExponentialMovingAverage", "Linear", "Sequential", "dropout"]
