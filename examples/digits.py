"""Train a small network to read scikit-learn's 8x8 handwritten digits."""

import argparse

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import refnn
from refnn import optim

BATCH_SIZE = 32
TEST_SIZE = 360


@refnn.without_apply_rng
@refnn.transform
def network(images):
    return refnn.nets.MLP([128, 10])(images)


optimizer = optim.adam(1e-3)


def loss(params, images, labels):
    logits = network.apply(params, images)
    return optim.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@refnn.jit
def step(params, opt_state, images, labels):
    gradients = refnn.grad(loss)(params, images, labels)
    updates, opt_state = optimizer.update(gradients, opt_state)
    return optim.apply_updates(params, updates), opt_state


def train(images, labels, epochs, seed):
    params = network.init(refnn.random.PRNGKey(seed), images[:1])
    opt_state = optimizer.init(params)
    shuffler = np.random.default_rng(seed)
    for _ in track(range(epochs), description="Training"):
        # Whole batches only, so that `step` sees one shape and is traced once.
        order = shuffler.permutation(len(images))[: len(images) // BATCH_SIZE * BATCH_SIZE]
        for batch in order.reshape(-1, BATCH_SIZE):
            params, opt_state = step(params, opt_state, images[batch], labels[batch])
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="passes over the training set")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the shuffling")
    options = parser.parse_args()
    if options.epochs < 0 or options.seed < 0:
        parser.error("--epochs and --seed can't be negative")

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    training, test = np.split(np.random.RandomState(0).permutation(len(images)), [-TEST_SIZE])

    params = train(images[training], labels[training], options.epochs, options.seed)
    guesses = network.apply(params, images[test]).argmax(axis=-1)
    correct = (guesses == labels[test]).sum().item()
    print(f"Test accuracy: {correct / TEST_SIZE:.1%} ({correct} of {TEST_SIZE} held-out digits)")


if __name__ == "__main__":
    main()
