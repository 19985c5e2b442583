"""Race examples/gpt2.py against PyTorch, both with a cache: python benchmarks/gpt2.py [MODEL]"""

import itertools
import resource
import runpy
import sys
import time
from pathlib import Path

import numpy as np
from measure import Row, fresh_processes, report

example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "gpt2.py"))
PROMPT = "The capital of France is"
LENGTHS = 32, 256  # of what is generated
TURNS = 3


def ours(config, params, prompt, count, getters=()):
    step = example["stepper"](config, len(prompt) + count, getters)
    return lambda: list(itertools.islice(example["generate"](step, params, prompt), count))


def pytorch(config, params, prompt, count):
    """The same network in torch.nn.functional, with a cache that is written in place."""
    import torch
    from torch.nn import functional

    width, heads = config["n_embd"], config["n_head"]
    weights = {
        module.removeprefix("gpt2/"): {name: torch.tensor(x.numpy()) for name, x in bundle.items()}
        for module, bundle in params.items()
    }

    def norm(name, x):
        return functional.layer_norm(x, (width,), weights[name]["scale"], weights[name]["offset"])

    def dense(name, x):
        return torch.addmm(weights[name]["b"], x, weights[name]["w"])

    @torch.inference_mode()
    def run():
        cache = torch.zeros(config["n_layer"], 2, 1, heads, len(prompt) + count, width // heads)
        words, text, seen = weights["wte"]["embeddings"], list(prompt), 0
        for _ in range(count):
            end = len(text)
            x = words[text[seen:]] + weights["wpe"]["embeddings"][seen:end]
            for i, past in enumerate(cache):
                qkv = dense(f"h_{i}/attn/c_attn", norm(f"h_{i}/ln_1", x))
                qkv = qkv.view(1, end - seen, 3, heads, -1).permute(2, 0, 3, 1, 4)
                past[..., seen:end, :] = qkv[1:]
                y = functional.scaled_dot_product_attention(
                    qkv[0], *past[..., :end, :], is_causal=not seen
                )
                x = x + dense(f"h_{i}/attn/c_proj", y[0].transpose(0, 1).reshape(-1, width))
                y = dense(f"h_{i}/c_fc", norm(f"h_{i}/ln_2", x))
                x = x + dense(f"h_{i}/c_proj", functional.gelu(y, approximate="tanh"))
            text.append(functional.linear(norm("ln_f", x[-1:]), words).argmax().item())
            seen = end
        return text[len(prompt) :]

    return run


def per_token(run, count):
    """Milliseconds of this process's own time, so that other programs hardly count."""
    start = time.process_time()
    run()
    return 1e3 * (time.process_time() - start) / count


def speed(model):
    config, tokenizer, params = example["load"](model)
    prompt, rows = tokenizer.encode(PROMPT).ids, []
    for count in LENGTHS:
        runs = [make(config, params, prompt, count) for make in (pytorch, ours)]
        if runs[0]() != runs[1]():
            raise AssertionError("refnn and PyTorch wrote different texts")
        times = np.min([[per_token(run, count) for run in runs] for _ in range(TURNS)], axis=0)
        rows.append(Row(f"A token, of {count}, against PyTorch", "ms", *times.tolist(), 1.0))
    getters = {"bfloat16": example["in_bfloat16"], "8 bits": example["quantized"](8)}
    for name, getter in getters.items():
        run = ours(config, params, prompt, LENGTHS[0], [getter])
        run()
        measured = per_token(run, LENGTHS[0])
        rows.append(
            Row(f"A token in {name}, against float32", "ms", rows[0].measured, measured, None)
        )
    return rows


def memory(model):
    """The peak of a whole process, the interpreter and the libraries included."""
    config, tokenizer, params = example["load"](model)
    ours(config, params, tokenizer.encode(PROMPT).ids, max(LENGTHS))()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    weights = sum(x.nbytes for bundle in params.values() for x in bundle.values())
    return [Row("Peak memory, against the weights", "MB", weights / 1e6, peak / 1e6, 2.0)]


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    with fresh_processes() as pool:
        sys.exit(report([*pool.apply(speed, [model]), *pool.apply(memory, [model])]))
