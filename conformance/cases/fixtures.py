"""Fixtures that the cases of several chapters import."""

import pytest


@pytest.fixture
def ready(tl, key):
    """Initialize a layer for these inputs with the chapter's `key`, and return it."""

    def initialize(layer, inputs):
        layer.init(tl.signature(inputs), rng=key)
        return layer

    return initialize


@pytest.fixture
def quantized(variables):
    def make(value, quantizer=None, precision=None, name="x", **kwargs):
        latent = variables.Variable(value, name=name, **kwargs)
        return variables.QuantizedVariable.from_variable(latent, quantizer, precision)

    return make
