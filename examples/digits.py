"""Train a small network to read scikit-learn's 8x8 handwritten digits."""

import argparse

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import refnn
from refnn import mixed_precision, optim

BATCH_SIZE = 32
TEST_SIZE = 360


@refnn.without_apply_rng
@refnn.transform
def network(images):
    return refnn.nets.MLP([128, 10])(images)


optimizer = optim.adam(1e-3)


def scaled_loss(params, scale, images, labels):
    logits = network.apply(params, images)
    return scale.scale(optim.softmax_cross_entropy_with_integer_labels(logits, labels).mean())


@refnn.jit
def step(params, opt_state, scale, images, labels):
    gradients = scale.unscale(refnn.grad(scaled_loss)(params, scale, images, labels))
    updates, new_opt_state = optimizer.update(gradients, opt_state)
    stepped = optim.apply_updates(params, updates), new_opt_state
    # If a gradient overflowed, skip this step and try a smaller scale on the next.
    finite = mixed_precision.all_finite(gradients)
    params, opt_state = mixed_precision.select_tree(finite, stepped, (params, opt_state))
    return params, opt_state, scale.adjust(finite)


def train(images, labels, scale, epochs, seed):
    params = network.init(refnn.random.PRNGKey(seed), images[:1])
    opt_state = optimizer.init(params)
    shuffler = np.random.default_rng(seed)
    for _ in track(range(epochs), description="Training"):
        # Whole batches only, so that `step` sees one shape and is traced once.
        order = shuffler.permutation(len(images))[: len(images) // BATCH_SIZE * BATCH_SIZE]
        for batch in order.reshape(-1, BATCH_SIZE):
            params, opt_state, scale = step(params, opt_state, scale, images[batch], labels[batch])
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="passes over the training set")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the shuffling")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="the dtype to compute in; weights and the loss stay in float32",
    )
    options = parser.parse_args()
    if options.epochs < 0 or options.seed < 0:
        parser.error("--epochs and --seed can't be negative")

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    training, test = np.split(np.random.RandomState(0).permutation(len(images)), [-TEST_SIZE])

    policy = mixed_precision.Policy("float32", options.precision, "float32")
    mixed_precision.set_policy(refnn.nets.MLP, policy)
    # bfloat16 has the range of float32, so only float16 loses small gradients without scaling.
    if options.precision == "float16":
        scale = mixed_precision.DynamicLossScale(2**15)
    else:
        scale = mixed_precision.NoOpLossScale()

    params = train(images[training], labels[training], scale, options.epochs, options.seed)
    guesses = network.apply(params, images[test]).argmax(axis=-1)
    correct = (guesses == labels[test]).sum().item()
    print(f"Test accuracy: {correct / TEST_SIZE:.1%} ({correct} of {TEST_SIZE} held-out digits)")


if __name__ == "__main__":
    main()
