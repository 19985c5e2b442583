"""Train a small transformer to write Python's documentation, one character at a time."""

import argparse
from pydoc_data.topics import topics

import numpy as np
from rich.progress import Progress

import refnn as hk
from refnn import optim

CONTEXT, WIDTH, HEADS, DEPTH = 32, 64, 4, 2
BATCH_SIZE, LEARNING_RATE = 32, 1e-2
SAMPLE_LENGTH, TEMPERATURE = 300, 0.7

# Topics repeat one another, and a paragraph that was trained on must not be held out too.
PARAGRAPHS = sorted({" ".join(part.split()) for t in topics.values() for part in t.split("\n\n")})
ALPHABET = sorted(set("\n".join(PARAGRAPHS)))


def encode(text):
    return np.searchsorted(ALPHABET, list(text)).astype(np.int32)


def layer_norm(x):
    return hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)


class Block(hk.Module):
    """Each position gathers from those up to it, and then works on what it gathered."""

    def __call__(self, x):
        causal = np.tri(x.shape[1], dtype=bool)[None, None]
        w_init = hk.initializers.VarianceScaling()
        y = layer_norm(x)
        x = x + hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=w_init)(y, y, y, mask=causal)
        return x + hk.nets.MLP([4 * WIDTH, WIDTH], activation=hk.nn.gelu)(layer_norm(x))


@hk.without_apply_rng
@hk.transform
def network(tokens):
    """From `[batch, CONTEXT]` characters to the logits of the character that follows each."""
    w_init = hk.initializers.TruncatedNormal(0.1)
    x = hk.Embed(len(ALPHABET), WIDTH, w_init=w_init)(tokens)
    x = x + hk.get_parameter("positions", [CONTEXT, WIDTH], init=w_init)
    for _ in range(DEPTH):
        x = Block()(x)
    return hk.Linear(len(ALPHABET))(layer_norm(x))


def loss(params, windows):
    logits = network.apply(params, windows[:, :-1])
    return optim.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def windows_of(tokens):
    """Every run of `CONTEXT` characters, with the one that follows it."""
    return np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)


def train(tokens, steps, seed):
    schedule = optim.warmup_cosine_decay_schedule(0.0, LEARNING_RATE, steps // 10, steps)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule))

    @hk.jit
    def step(params, opt_state, batch):
        value, gradients = hk.value_and_grad(loss)(params, batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, value

    params = network.init(hk.random.PRNGKey(seed), tokens[None, :CONTEXT])
    opt_state = optimizer.init(params)
    windows, shuffler = windows_of(tokens), np.random.default_rng(seed)
    with Progress() as progress:
        bar = progress.add_task("Training", total=steps)
        for _ in range(steps):
            batch = windows[shuffler.integers(len(windows), size=BATCH_SIZE)]
            params, opt_state, value = step(params, opt_state, batch)
            progress.update(bar, advance=1, description=f"Training, loss {value.item():.2f}")
    return params


def sample(params, prompt, seed):
    @hk.jit
    def draw(key, context):
        return hk.random.categorical(key, network.apply(params, context[None])[0, -1] / TEMPERATURE)

    text, keys = prompt, hk.PRNGSequence(seed)
    for _ in range(SAMPLE_LENGTH):
        # The context is always full, so that `draw` sees one shape and is traced once.
        context = encode(f"\n{text}".rjust(CONTEXT)[-CONTEXT:])
        text += ALPHABET[draw(next(keys), context).item()]
    return text


def unigram_loss(training, held_out):
    """The loss of a model that ignores context, and knows only how common each character is."""
    counts = np.bincount(training, minlength=len(ALPHABET)) + 1
    return -np.log(counts[held_out] / counts.sum()).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="batches to train on")
    parser.add_argument("--seed", type=int, default=0, help="seeds weights, batches and the sample")
    parser.add_argument("--prompt", default="The ", help="how the sample begins")
    options = parser.parse_args()
    if options.steps < 1 or not 0 <= options.seed < 2**32:
        parser.error("--steps must be at least 1, and --seed from 0 to 2**32 - 1")
    if unknown := sorted(set(options.prompt) - set(ALPHABET)):
        parser.error(f"--prompt has characters that the training text lacks: {unknown}")

    paragraphs = np.random.RandomState(0).permutation(np.array(PARAGRAPHS, object))
    parts = np.split(paragraphs, [len(paragraphs) // 20])
    held_out, training = (encode("\n".join(part)) for part in parts)

    params = train(training, options.steps, options.seed)
    ours, baseline = loss(params, windows_of(held_out)[::CONTEXT]), unigram_loss(training, held_out)
    print(f"Held-out loss: {ours.item():.2f} nats a character (unigram baseline: {baseline:.2f})")
    print(f"\n{sample(params, options.prompt, options.seed)}")


if __name__ == "__main__":
    main()
