"""Layers: each is a formula, the shapes of its parameters, and a short forward pass.

    basic, bias, reshaping, deferred        Linear, Sequential, dropout and the small ones
    batch_norm, layer_norm, spectral_norm   normalization, on `standardize` and `affine`
    moving_averages, params_trees           moving averages
    convolution*, depthwise, pooling        sliding windows, in the `data_formats`
    embedding, attention                    what a transformer adds
    recurrent*                              cores, and unrolling them

A layer makes its parameters when it is first called, in the sizes and the dtype of its input.
The arithmetic is in `refnn.ops`, and the public names are in `refnn`.
"""
