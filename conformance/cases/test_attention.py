"""Embedding and attention, against their formulas in float64."""

import functools

import numpy as np
import pytest

from refnn.conformance.cases.layer_helpers import (
    EPS,
    central_differences,
    init_and_apply,
    normal,
    shapes,
)
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

STYLES = ["ARRAY_INDEX", "ONE_HOT"]
TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)


@pytest.fixture
def run(hk):
    return functools.partial(init_and_apply, hk)


# Embedding


@clause("ATT-1", "ATT-3")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shape", [(), (7,), (2, 3), (0, 3)], ids=str)
def test_embed_reads_rows(hk, run, rng, style, shape):
    ids = rng.integers(5, size=shape, dtype=np.uint8)
    y, params, _ = run(lambda: hk.Embed(embedding_matrix=TABLE, lookup_style=style)(ids))
    assert shapes(params) == {"embed/embeddings": (5, 3)}
    assert_identical(y, TABLE[ids])


@clause("ATT-1")
@pytest.mark.parametrize("ids", [[1.0], [True]], ids=str)
def test_ids_are_integers(hk, run, ids):
    with pytest.raises(ValueError):
        run(lambda: hk.Embed(5, 3)(ids))


@clause("ATT-2")
def test_the_initial_table(hk, jax, jnp, run):
    def tables():
        options = {}, {"w_init": jnp.ones}, {"embedding_matrix": np.float16(TABLE)}
        return [hk.Embed(5, 3, **option).embeddings for option in options]

    key = jax.random.split(jax.random.PRNGKey(42))[1]
    expected = jax.random.truncated_normal(key, -2, 2, [5, 3]), jnp.ones([5, 3]), np.float16(TABLE)
    for table, wanted in zip(run(tables)[0], expected, strict=True):
        assert_identical(table, wanted)


@clause("ATT-2")
@pytest.mark.parametrize("args", [(5,), (None, 3), (4, 3, TABLE), (5, 4, TABLE)])
def test_sizes_that_are_missing_or_disagree(hk, run, args):
    with pytest.raises(ValueError):
        run(lambda: hk.Embed(*args))


@clause("ATT-3")
def test_a_call_may_choose_the_style(hk, run):
    def last(style):
        return hk.Embed(embedding_matrix=np.float16(TABLE), lookup_style="one_hot")(-1, style)

    assert_identical(run(last, None)[0], np.float32(TABLE[-1]))
    assert_identical(run(last, hk.EmbedLookupStyle.ARRAY_INDEX)[0], np.float16(TABLE[-1]))
    with pytest.raises(AttributeError):
        run(last, "hashed")


@clause("ATT-3")
@pytest.mark.parametrize("style", STYLES)
def test_a_negative_id_counts_from_the_end(hk, run, style):
    table, ids = np.arange(300, dtype=np.float32)[:, None], np.int16([-1, -300, 7])
    y, _, _ = run(lambda: hk.Embed(embedding_matrix=table, lookup_style=style)(ids))
    assert_identical(y, table[ids])


@clause("ATT-4")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("bad", [5, -6])
@pytest.mark.parametrize("how", ["eager", "jit", "grad", "vmap", "scan"])
def test_an_id_beyond_the_table(hk, jax, jnp, style, bad, how):
    def total(ids):
        return apply(params, ids).sum()

    init, apply = hk.without_apply_rng(
        hk.transform(lambda ids: hk.Embed(5, 3, lookup_style=style, name="words")(ids))
    )
    params, batch = init(42, [0, 0]), jnp.array([[0, 1], [2, bad]])
    calls = {
        "eager": lambda: total(batch[1]),
        "jit": lambda: jax.jit(total)(batch[1]),
        "grad": lambda: jax.jit(jax.grad(lambda p, ids: apply(p, ids).sum()))(params, batch[1]),
        "vmap": lambda: jax.jit(jax.vmap(total))(batch),
        "scan": lambda: jax.lax.scan(lambda carry, ids: (carry, total(ids)), 0, batch)[1],
    }
    with pytest.raises(IndexError, match=r"int32\[2\].*float32\[5, ?3\].*'words'"):
        jax.tree.map(np.asarray, calls[how]())


@clause("ATT-1", "ATT-5")
@pytest.mark.parametrize("style", STYLES)
def test_the_gradients_of_a_tied_table_add(hk, jax, rng, style):
    def loss():
        embed = hk.Embed(embedding_matrix=TABLE, lookup_style=style)
        return ((embed(ids) @ embed.embeddings.T) * g).sum()

    ids, g = np.int32([1, 4, 1]), np.float32(rng.integers(-9, 9, [3, 5]))
    model = hk.transform(loss)
    as_input, as_output = np.eye(5, dtype=np.float32)[ids].T @ g @ TABLE, g.T @ TABLE[ids]
    gradient = jax.grad(model.apply)(model.init(None), None)
    assert_identical(gradient["embed"]["embeddings"], as_input + as_output)


@clause("ATT-6")
def test_one_hot(hk, jnp):
    assert_identical(hk.one_hot(jnp.array([1, 2]), 2), np.float32([[0, 1], [0, 0]]))
    assert_identical(hk.one_hot(jnp.array(0), 2, "int8"), np.int8([1, 0]))


@clause("ATT-6")
def test_multinomial(hk, jax, rng):
    key, logits = jax.random.PRNGKey(42), normal(rng, 2, 3, 4)
    draws = jax.random.categorical(key, logits, shape=(9, 2, 3))
    assert_identical(hk.multinomial(key, logits, 9), np.moveaxis(np.asarray(draws), 0, -1))


# Attention


@pytest.fixture
def layer(hk):
    """Builds two heads, with keys of size 3 and weights that keep values near 1."""
    init = hk.initializers.RandomUniform(-0.5, 0.5)
    return functools.partial(hk.MultiHeadAttention, 2, 3, w_init=init, b_init=init)


def attended(params, query, key, value, mask=True):
    """The layer's formula, a head at a time."""

    def project(name, x):
        weights = params[f"multi_head_attention/{name}"]
        return np.float64(x) @ np.asarray(weights["w"]) + np.asarray(weights["b"])

    projected = map(project, ["query", "key", "value"], [query, key, value])
    heads = []
    for h, (q, k, v) in enumerate(zip(*(np.split(x, 2, -1) for x in projected), strict=True)):
        seen = mask if mask is True else mask[..., h % mask.shape[-3], :, :]
        weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(3)) * seen
        weights += ~weights.any(-1, keepdims=True)
        heads.append(weights / weights.sum(-1, keepdims=True) @ v)
    return project("linear", np.concatenate(heads, -1))


def assert_close(actual, expected):
    """Allow for four sums in a row, each of up to ten terms no larger than about 3."""
    assert_within(actual, expected, 4 * 10 * 3 * EPS)


@clause("ATT-7")
@pytest.mark.parametrize(
    ("of_query", "of_key"), [((), ()), ((2, 3), (3,)), ((2, 1), (3,)), ((0,), (0,))], ids=str
)
def test_attention(run, layer, rng, of_query, of_key):
    inputs = normal(rng, *of_query, 4, 5), normal(rng, *of_key, 6, 2), normal(rng, *of_key, 6, 3)
    y, params, _ = run(lambda: layer(value_size=4, model_size=7)(*inputs))
    assert_close(y, attended(params, *inputs))


@clause("ATT-7", "ATT-10")
def test_the_gradient_of_causal_self_attention(hk, jax, layer, rng):
    x, g, mask = normal(rng, 4, 3), normal(rng, 4, 6), np.tri(4, dtype=bool)[None]
    model = hk.transform(lambda x: (layer()(x, x, x, mask) * g).sum())
    params = model.init(42, x)
    expected = central_differences(lambda x: (attended(params, x, x, x, mask) * g).sum(), x)
    assert_close(jax.grad(model.apply, 2)(params, None, x), expected)


@clause("ATT-7")
@pytest.mark.parametrize("inputs", [[(3,)] * 3, [(2, 3), (4, 3), (5, 3)]], ids=["rank", "length"])
def test_inputs_that_do_not_fit(jnp, run, layer, inputs):
    with pytest.raises(ValueError):
        run(lambda: layer()(*map(jnp.ones, inputs)))


@clause("ATT-8")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_projections(jax, jnp, run, layer, dtype):
    x = jnp.ones([4, 5], dtype)
    y, params, _ = run(lambda: layer(value_size=4, with_bias=False)(x, x, x))
    assert list(shapes(params).items()) == [
        ("multi_head_attention/query/w", (5, 6)),
        ("multi_head_attention/key/w", (5, 6)),
        ("multi_head_attention/value/w", (5, 8)),
        ("multi_head_attention/linear/w", (8, 6)),
    ]
    assert {str(leaf.dtype) for leaf in jax.tree.leaves((y, params))} == {dtype}


@clause("ATT-9")
def test_one_initializer(hk, run, rng):
    def attend(*scale, **init):
        return run(lambda: hk.MultiHeadAttention(2, 3, *scale, **init)(x, x, x))[0]

    x, w_init = normal(rng, 4, 5), hk.initializers.VarianceScaling(2.0)
    with pytest.warns(DeprecationWarning):
        assert_identical(attend(2.0), attend(w_init=w_init))
        with pytest.raises(ValueError):
            attend(2.0, w_init=w_init)
    with pytest.raises(ValueError):
        attend()


@clause("ATT-10")
@pytest.mark.parametrize("shape", [(1, 1, 1, 4, 4), (2, 3, 2, 4, 4), (1, 3, 1, 1, 4)], ids=str)
def test_a_mask(run, layer, rng, shape):
    x, mask = normal(rng, 2, 3, 4, 5), np.float32(rng.integers(3, size=shape))
    mask[0, 0, 0, 0] = 0
    y, params, _ = run(lambda: layer()(x, x, x, mask))
    assert_close(y, attended(params, x, x, x, mask != 0))


@clause("ATT-10")
def test_a_float16_query_that_sees_no_key(run, layer, rng):
    x, mask = np.float16(normal(rng, 4, 5)), np.zeros([1, 4, 4], bool)
    y, params, _ = run(lambda: layer()(x, x, x, mask))
    assert_within(y, attended(params, x, x, x, mask), 4 * 3 * 2.0**-10)  # four roundings


@clause("ATT-10")
@pytest.mark.parametrize("shape", [(4, 4), (1, 4, 4), (1, 1, 4, 3), (2, 1, 4, 4)], ids=str)
def test_a_mask_that_does_not_fit(jnp, run, layer, shape):
    x = jnp.ones([1, 4, 5])
    with pytest.raises(ValueError):
        run(lambda: layer()(x, x, x, jnp.ones(shape, bool)))
