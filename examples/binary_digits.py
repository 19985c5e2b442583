"""Train a binary network on scikit-learn's 8x8 digits, then pack its weights into bits."""

import argparse
import functools

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import refnn
from refnn import optim, quant

BATCH_SIZE = 32
TEST_SIZE = 360


@refnn.without_apply_rng
@refnn.transform_with_state
def network(x, is_training):
    # The pixels go in as they are. Every later layer sees only the signs of its inputs.
    for size, inputs in [(256, None), (256, "ste_sign"), (10, "ste_sign")]:
        x = quant.QuantLinear(size, False, input_quantizer=inputs, kernel_quantizer="ste_sign")(x)
        x = refnn.BatchNorm(create_scale=False, create_offset=True, decay_rate=0.9)(x, is_training)
    return x


def kernels(params):
    return refnn.data_structures.map(lambda _, name, x: name == "w", params)


def others(params):
    return refnn.data_structures.map(lambda _, name, x: name != "w", params)


OPTIMIZERS = {
    "adam": optim.adam(1e-3),  # moves latent weights, whose signs are the kernel
    "bop": optim.chain(  # flips the signs themselves
        optim.masked(optim.bop(threshold=1e-6, gamma=1e-3), kernels),
        optim.masked(optim.adam(1e-2), others),
    ),
}


def loss(params, state, images, labels):
    logits, state = network.apply(params, state, images, True)
    return optim.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state


def step(optimizer, params, state, opt_state, images, labels):
    gradients, state = refnn.grad(loss, has_aux=True)(params, state, images, labels)
    updates, opt_state = optimizer.update(gradients, opt_state, params)
    params = refnn.data_structures.map(
        lambda _, name, x: quant.WeightClip()(x) if name == "w" else x,
        optim.apply_updates(params, updates),
    )
    return params, state, opt_state


def train(optimizer, images, labels, epochs, seed):
    params, state = network.init(refnn.random.PRNGKey(seed), images[:BATCH_SIZE], True)
    carry = params, state, optimizer.init(params)
    jitted_step = refnn.jit(functools.partial(step, optimizer))
    shuffler = np.random.default_rng(seed)
    for _ in track(range(epochs), description="Training"):
        # Whole batches only, so that `step` sees one shape and is traced once.
        order = shuffler.permutation(len(images))[: len(images) // BATCH_SIZE * BATCH_SIZE]
        for batch in order.reshape(-1, BATCH_SIZE):
            carry = jitted_step(*carry, images[batch], labels[batch])
    return carry[:2]


def report(title, params, state, images, labels):
    logits, _ = network.apply(params, state, images, False)
    accuracy = (logits.argmax(axis=-1) == labels).mean().item()
    weights = [bundle["w"] for bundle in params.values() if "w" in bundle]
    size, total = (sum(x.nbytes for x in refnn.tree.leaves(part)) for part in (weights, params))
    print(f"{title}: {size:7,} bytes of kernels, {total:7,} in all, test accuracy {accuracy:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--epochs", type=int, default=30, help="passes over the training set")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the shuffling")
    options = parser.parse_args()
    if options.epochs < 0 or options.seed < 0:
        parser.error("--epochs and --seed can't be negative")

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 8 - 1).astype(np.float32)
    training, test = np.split(np.random.RandomState(0).permutation(len(images)), [-TEST_SIZE])

    optimizer = OPTIMIZERS[options.optimizer]
    params, state = train(
        optimizer, images[training], labels[training], options.epochs, options.seed
    )
    packed = quant.pack(network.apply, params, state, images[:1], False)
    report("Latent", params, state, images[test], labels[test])
    report("Packed", packed, state, images[test], labels[test])


if __name__ == "__main__":
    main()
