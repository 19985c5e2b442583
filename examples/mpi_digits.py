"""Train on handwritten digits in several processes: mpiexec -n 2 python examples/mpi_digits.py"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import refnn
from refnn import checkpoint, distribute, optim, variables

BATCH_SIZE = 64  # of all the processes together
TEST_SIZE = 360


@refnn.without_apply_rng
@refnn.transform
def network(images):
    return refnn.nets.MLP([128, 10])(images)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training set")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint there at the end")
    options = parser.parse_args()

    # Every process runs all of this, and draws the same batches. `split` gives each its share.
    pixels, labels = load_digits(return_X_y=True)
    images, shuffler = (pixels / 16).astype(np.float32), np.random.RandomState(0)
    training, test = np.split(shuffler.permutation(len(images)), [-TEST_SIZE])

    strategy = distribute.MPIStrategy()
    with strategy.scope():
        params = variables.from_tree(network.init(0, images[:1]))
        optimizer = optim.Adam(3e-3)

    def learn(images, labels):
        def loss():
            logits = network.apply(params, images)
            losses = optim.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.sum() / BATCH_SIZE

        optimizer.minimize(loss, refnn.tree.leaves(params))

    def hits(images, labels):
        return network.apply(params, images).argmax(axis=-1) == labels

    step = refnn.jit(lambda *batch: strategy.run(learn, strategy.split(batch)))
    for _ in range(options.epochs):
        order = shuffler.permutation(training)[: len(training) // BATCH_SIZE * BATCH_SIZE]
        for batch in order.reshape(-1, BATCH_SIZE):
            step(images[batch], labels[batch])

    right = strategy.run(hits, strategy.split((images[test], labels[test])))
    accuracy = strategy.reduce("mean", right, axis=0).item()
    if strategy.rank == 0:
        print(f"Test accuracy: {accuracy:.1%}, with {strategy.num_replicas_in_sync} replica(s)")
    if options.save:  # all of them ask, and one writes
        checkpoint.Checkpoint(params=params, optimizer=optimizer).write(options.save)


if __name__ == "__main__":
    main()
