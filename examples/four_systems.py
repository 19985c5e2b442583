"""Train one network with the ideas of four frameworks at once, on scikit-learn's digits.

It is a Serial (Trax) of modules (Haiku), run in chunks, with binary weights (Larq), in float16 with
loss scaling (TensorFlow). None of the four parts knows of the others.
"""

import numpy as np
from sklearn.datasets import load_digits

import refnn
from refnn import mixed_precision, optim, quant
from refnn import stack as tl

EPOCHS, BATCH_SIZE, CHUNK_SIZE, TEST_SIZE = 20, 64, 16, 360

half = mixed_precision.parse_policy("params=float32,compute=float16,output=float32")
binary = quant.quantize_parameters("ste_sign")


def binary_dense(width):
    def forward(x):
        # Getters run from the outside in: a weight becomes its sign, and then a float16.
        with refnn.custom_getter(binary), mixed_precision.push_policy(refnn.Linear, half):
            y = refnn.Linear(width, with_bias=False)(x)
        return refnn.LayerNorm(-1, create_scale=True, create_offset=True)(y)

    return tl.from_module(forward)


network = tl.Chunk(tl.Serial(binary_dense(256), tl.Relu(), binary_dense(10)), CHUNK_SIZE)
objective = tl.Serial(network, tl.CategoryCrossEntropy())
optimizer = optim.adam(5e-3)


@refnn.jit
def step(weights, moments, scale, batch):
    gradients = refnn.grad(lambda w: scale.scale(objective(batch, weights=w)))(weights)
    gradients = scale.unscale(gradients)
    updates, new_moments = optimizer.update(gradients, moments)
    stepped = optim.apply_updates(weights, updates), new_moments
    # If the scale was too large for float16, skip the step and lower it.
    finite = mixed_precision.all_finite(gradients)
    return *mixed_precision.select_tree(finite, stepped, (weights, moments)), scale.adjust(finite)


def main():
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 8 - 1).astype(np.float32)
    shuffler = np.random.RandomState(0)
    training, test = np.split(shuffler.permutation(len(images)), [-TEST_SIZE])

    example = images[:BATCH_SIZE], labels[:BATCH_SIZE]
    weights, _ = objective.init(tl.signature(example), refnn.random.PRNGKey(0))
    moments, scale = optimizer.init(weights), mixed_precision.DynamicLossScale(2.0**24)
    for _ in range(EPOCHS):
        order = shuffler.permutation(training)[: len(training) // BATCH_SIZE * BATCH_SIZE]
        for rows in order.reshape(-1, BATCH_SIZE):
            weights, moments, scale = step(weights, moments, scale, (images[rows], labels[rows]))

    objective.weights = weights  # which reaches `network`, since that is a part of it
    accuracy = tl.Serial(network, tl.CategoryAccuracy())((images[test], labels[test]))
    print(
        f"Test accuracy: {accuracy.item():.1%}, at a loss scale of {scale.loss_scale.item():,.0f}"
    )


if __name__ == "__main__":
    main()
