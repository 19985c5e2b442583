"""Keras numbers a layer's weights. Their names follow from its class and its options.

An option that the file doesn't state may have either value. So list what the layer could have
saved, and give names only if exactly one of those lists is as long as what it did save.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

Config = Mapping[str, Any]

_DENSE = r"(quant|einsum|ternary)?dense"
_EMBEDDING = r"(reversible)?embedding"
_FLOAT8 = """inputs_scale inputs_amax_history kernel_scale kernel_amax_history outputs_grad_scale
    outputs_grad_amax_history"""

# By class and quantization, in Keras's order. `name?option` is there only if the option is on.
_WEIGHTS = {
    (_DENSE, None): "kernel bias?use_bias",
    (_DENSE, "int8"): "kernel bias?use_bias kernel_scale",
    (_DENSE, "int4"): "kernel bias?use_bias kernel_scale zero_point?blocks g_idx?blocks",
    (_DENSE, "float8"): f"kernel bias?use_bias {_FLOAT8}",
    (_EMBEDDING, None): "embeddings reverse_embeddings?untied",
    (_EMBEDDING, "int8"): """embeddings embeddings_scale
        reverse_embeddings?untied reverse_embeddings_scale?untied""",
    (_EMBEDDING, "int4"): """embeddings embeddings_scale embeddings_zero?blocks g_idx?blocks
        reverse_embeddings?untied reverse_embeddings_scale?untied
        reverse_embeddings_zero?untied?blocks""",
    (r"(quant)?(conv\dd(transpose)?|locallyconnected\dd)", None): "kernel bias?use_bias",
    (r"(quant)?depthwiseconv\dd", None): "depthwise_kernel bias?use_bias",
    (r"(quant)?separableconv\dd", None): "depthwise_kernel pointwise_kernel bias?use_bias",
    (r"(sync)?batchnormalization", None): """gamma?scale beta?center moving_mean moving_variance
        moving_stddev?renorm renorm_mean?renorm renorm_stddev?renorm""",
    (r"(layer|group)normalization", None): "gamma?scale beta?center",
    (r"rmsnormalization", None): "scale",
    (r"spectralnormalization", None): "kernel vector_u",
    (r"normalization", None): "mean variance count",
    (r"prelu", None): "alpha",
    (r"attention", None): "scale?use_scale concat_score_weight?concat",
    (r"additiveattention", None): "scale?use_scale",
    (r"(lstm|gru|simplernn|convlstm\dd)cell", None): "kernel recurrent_kernel bias?use_bias",
}


def weight_names(kind: str, config: Config, dtypes: list[str]) -> list[str] | None:
    """Name a layer's weights, whose dtypes are codes such as "<f4", or return None if in doubt.

    >>> weight_names("dense", {"use_bias": False}, ["|i1", "<f4"])
    ['kernel', 'kernel_scale']
    >>> weight_names("batchnormalization", {}, ["<f4"] * 3)  # without gamma, or without beta?
    """
    options = _options(kind, config)
    fitting = {
        names
        for (pattern, mode), weights in _WEIGHTS.items()
        if re.fullmatch(pattern, kind) and mode in _quantizations(config, dtypes[0])
        for names in _variants(weights, options)
        if len(names) == len(dtypes)
    }
    return list(fitting.pop()) if len(fitting) == 1 else None


def _options(kind: str, config: Config) -> Config:
    """Return the config, with a flag for each option that it states in another form."""
    options = dict(config)
    if "bias_axes" in config:
        options["use_bias"] = config["bias_axes"] is not None
    if "score_mode" in config:
        options["concat"] = config["score_mode"] == "concat"
    if "tie_weights" in config or kind == "embedding":
        options["untied"] = not config.get("tie_weights", True)
    if config.get("rms_scaling"):
        options.update(scale=True, center=False)
    return options


def _quantizations(config: Config, kernel_dtype: str) -> list[str | None]:
    """A layer's dtype policy states its quantization. That of a layer within it shows less."""
    policy = config.get("dtype")
    if isinstance(policy, dict):
        policy = policy.get("config", {}).get("mode") or policy.get("config", {}).get("name")
    if isinstance(policy, str) and not re.fullmatch(r"(mixed_)?b?float(16|32|64)|map_.*", policy):
        return [re.split("[_/]", policy)[0]]  # as in "int8_from_float32" and "int4/128"
    if kernel_dtype[1] in "fV":
        return [None, "float8"]
    return ["int8", "int4"] if kernel_dtype == "|i1" else []


def _variants(weights: str, options: Config) -> Iterator[tuple[str, ...]]:
    """Yield the names for each setting of the options that aren't stated."""
    entries = [entry.split("?") for entry in weights.split()]
    unknown = list({x for _, *needed in entries for x in needed if x not in options})
    for values in itertools.product([False, True], repeat=len(unknown)):
        setting = {**options, **dict(zip(unknown, values))}
        yield tuple(name for name, *needed in entries if all(setting[x] for x in needed))
