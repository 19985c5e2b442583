"""Changes to refnn's own source, each of which gets one behaviour wrong.

To try one on any cases: python tests/faults/semantic_faults.py "getters run in reverse" -k GET-2
"""

import functools
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path

# For each file of cases, the faults that it must catch: a name, some source, and its replacement.
# fmt: off
TABLE = {
    "test_scopes.py": {
        "a scope leaks across threads": ('self._variable = ContextVar(f"refnn.{name}", default=default)', "self._variable = __import__('semantic_faults').Global(default)"),
        "a scope outlives an exception": ("self._variable.reset(self._token)", "exception[0] or self._variable.reset(self._token)"),
    },
    "test_interceptors.py": {
        "getters run in reverse": ("for interceptor in reversed(self._stack.get()):", "for interceptor in self._stack.get():"),
        "only the innermost hook runs": ("for interceptor in reversed(self._stack.get()):", "for interceptor in self._stack.get()[-1:]:"),
        "leaving a block drops every hook": ("self._stack.assign(self._stack.get()[:-1])", "self._stack.assign(())"),
        "getters see only the first read": ("if is_new or hooks.PARAMETER_GETTERS:", "if is_new:"),
        "state getters see only the first read": ("if value is ABSENT or hooks.STATE_GETTERS:", "if value is ABSENT:"),
        "getters always see state": ("(params, PARAMETER_GETTERS), (state, STATE_GETTERS)", "(params, PARAMETER_GETTERS), (True, STATE_GETTERS)"),
        "getters always see params": ("(params, PARAMETER_GETTERS), (state, STATE_GETTERS)", "(True, PARAMETER_GETTERS), (state, STATE_GETTERS)"),
        "creators always see state": ("(params, PARAMETER_CREATORS), (state, STATE_CREATORS)", "(params, PARAMETER_CREATORS), (True, STATE_CREATORS)"),
        "creators always see params": ("(params, PARAMETER_CREATORS), (state, STATE_CREATORS)", "(True, PARAMETER_CREATORS), (state, STATE_CREATORS)"),
        "a setter's result is dropped": ("value = hooks.STATE_SETTERS.around(_unchanged, request)(value)", "hooks.STATE_SETTERS.around(_unchanged, request)(value)"),
        "a creator can't change the dtype": ("        return init(shape, dtype)\n\n    create =", "        return init(shape, request.original_dtype)\n\n    create ="),
        "a method interceptor loses keywords": ("interceptor(rest, args, kwargs, context)", "interceptor(rest, args, {}, context)"),
    },
    "test_contexts.py": {
        "the caller's params are shared": ("path: dict(bundle) for path, bundle in given.items() if isinstance(bundle, Mapping)", "path: bundle for path, bundle in given.items() if isinstance(bundle, Mapping)"),
        "the initial state follows every write": ("        if self.state.get(path, name) is ABSENT:\n", "        if True:\n"),
        "a context forgets its names on leaving": ("Frame(self, self._keys, self._names)", "Frame(self, self._keys, Names())"),
        "apply makes missing parameters": ("self.params = Store({}) if params is None else FrozenStore(params)", "self.params = Store(params or {})"),
    },
    "test_stores.py": {
        "only the rank is checked": ('if getattr(value, "shape", None) != wanted:', 'if not hasattr(value, "shape") or len(value.shape) != len(wanted):'),
        "a shape is not checked": ('if getattr(value, "shape", None) != wanted:', 'if False:'),
        "collected bundles are the store's own": ("return {path: dict(bundle) for path, bundle in bundles if", "return {path: bundle for path, bundle in bundles if"),
    },
    "test_transforms.py": {
        "state is not threaded": ("return out, context.collect_state()", "return out, context.collect_initial_state()"),
        "apply ignores the state given": ("new_context(params=params or {}, state=state, rng=rng)", "new_context(params=params or {}, rng=rng)"),
        "init returns the final state": ("context.collect_params(), context.collect_initial_state()", "context.collect_params(), context.collect_state()"),
        "apply with no params initializes": ("new_context(params=params or {}, state=state", "new_context(params=params, state=state"),
        "transform drops state silently": ("        out, state = f.apply(params, None, rng, *args, **kwargs)\n", "        out, state = f.apply(params, None, rng, *args, **kwargs)[0], {}\n"),
    },
    "test_modules.py": {
        "numbers go on across calls": ("Frame(self.context, self.keys, Names(), module, method, self)", "Frame(self.context, self.keys, self.names, module, method, self)"),
        "a numbered name doesn't move the counter": ("max(self._next_number.get(stem, 0), number + 1)", "self._next_number.get(stem, 0) + 1"),
        "a low number moves the counter back": ("max(self._next_number.get(stem, 0), number + 1)", "number + 1"),
        "a name may be taken twice": ("if path in self._taken and not forced:", "if False:"),
        "a constructor's children have no tilde": ('f"{path}/~/" if method == "__init__"', 'f"{path}/" if method == "__init__"'),
        "acronyms aren't split": ("|(?<=.)(?=[A-Z][a-z])", ""),
    },
    "test_keys.py": {
        "the kept key is the last of a split": ("key, *fresh = random.split(key, num + 1)", "*fresh, key = random.split(key, num + 1)"),
        "a key is handed out twice": ("self._state.set((key, spare[num:]))", "self._state.set((key, spare[num - 1 :] if num > 1 else spare[num:]))"),
        "new keys jump the queue": ("(key, (*spare, *fresh))", "(key, (*fresh, *spare))"),
        "with_rng stops at a module": ("Frame(self.context, self.keys, Names()", "Frame(self.context, self.context._keys, Names()"),
    },
    "test_tracing.py": {
        "jit's key lacks the static arguments": ("key = static, *[value() for value in scope.KEYED]", "key = None, *[value() for value in scope.KEYED]"),
        "jit takes 1 for 1.0": ("return type(value), tuple(map(_typed, value))", "return None, tuple(map(_typed, value))"),
    },
    "test_control.py": {
        "a reverse scan begins at the front": ("x[-1 if reverse else 0] if length", "x[0] if length"),
        "a reverse scan's first output is misplaced": ("[:: -1 if reverse else 1]", "[::1]"),
        "cond takes only 1 for true": ("(as_array(pred) == 0)", "(as_array(pred) != 1)"),
        "an empty loop runs once at init": ("value = tree.map(functools.partial(jnp.where, lower < upper), first, value)", "value = first"),
        "vmap's rows share a key": ("if not split_rng or FRAME.get() is None:", "if True:"),
    },
    "test_lifting.py": {
        "lifted state is not written back": ("            self._context.write_state(path, name, value)\n", "            pass\n"),
        "lift may overwrite": ("if not self._allow_reuse:", "if False:"),
        "an updater may be forgotten": ("self._context.exit_checks.append(self.assert_used)", "pass"),
    },
    "test_normalization.py": {
        "an average is not debiased": ("hidden / (1.0 - decay**counter) if self.zero_debias", "hidden if self.zero_debias"),
    },
    "test_variables.py": {
        "a tape watches frozen variables": ("if variable is not None and variable.trainable:", "if variable is not None:"),
        "a tape records while it is paused": ("        if not self.paused:\n            super().record(note)", "        if True:\n            super().record(note)"),
        "a tape may be used twice": ("self._tape.paused = self._spent = True", "self._tape.paused = True"),
        "assign_sub adds": ('"assign_sub", jnp.subtract', '"assign_sub", jnp.add'),
    },
    "test_autocast.py": {
        "jit ignores autocast": ('Scope("autocast", None, under_jit="key")', 'Scope("autocast", None)'),
        "an inner scope can't turn autocast off": ("bool(report_cast_dtype)) if casts else None)", "bool(report_cast_dtype)) if casts else _cast.get())"),
        "the cast dtype is always reported": ("if cast and cast.reported else", "if cast else"),
    },
    "test_policies.py": {
        "a policy is ignored": ("return self.table.get(path) or self.table.get(kind)", "return None"),
        "a class's policy beats a path's": ("self.table.get(path) or self.table.get(kind)", "self.table.get(kind) or self.table.get(path)"),
        "outputs are not cast": ("return policy.cast_to_output(result) if policy else result", "return result"),
        "parameters are made in the compute dtype": ("dtype = policy.param_dtype", "dtype = policy.compute_dtype"),
        "state is cast": ("custom_getter(_read_in_compute_dtype)", "custom_getter(_read_in_compute_dtype, state=True)"),
        "push_policy forgets the old policy": ("_put(key, before)", "_put(key, None)"),
        "a policy casts integers": (" and array.dtype.name in _SPELLINGS", ""),
    },
    "test_loss_scaling.py": {
        "the scale grows a step late": ("self.counter + 1 >= self.period", "self.counter >= self.period"),
        "the scale grows to infinity": ("ripe & jnp.isfinite(larger)", "ripe"),
        "the scale has no floor": ("jnp.maximum(scale / self.factor, minimum)", "scale / self.factor"),
        "a bad step keeps the count": ("jnp.where(good & ~ripe, self.counter + 1, 0)", "jnp.where(good & ripe, 0, self.counter + good)"),
        "infinity counts as finite": ("jnp.isfinite(leaf).all()", "(~jnp.isnan(leaf)).all()"),
        "one finite gradient is enough": ("functools.reduce(operator.and_, checks)", "functools.reduce(operator.or_, checks)"),
        "a bad step is not skipped": ("finite if keep is None else keep & finite", "keep"),
    },
    "test_replicas.py": {
        "every replica reads the first copy": ("(self._own_cell() or self.cells[0]).get()", "self.cells[0].get()"),
        "the last replica counts as the first": ('values[0] if op == "only_first_replica"', 'values[-1] if op == "only_first_replica"'),
    },
    "test_quantization.py": {
        "a view's reading is taken for what is stored": ("        return self._variable.stored()\n", "        return self.value()\n"),
        "an inner view is skipped": ('"view", self)(self._variable.value())', '"view", self)(self._variable.stored())'),
        "jit ignores the quantized scope": ('Scope("quantized", False, under_jit="key")', 'Scope("quantized", False)'),
        "a variable is always quantized": ("if self.quantizer is None or not should_quantize():", "if self.quantizer is None:"),
    },
    "test_quantizers.py": {
        "sign(0) is 0": ("return one_or_nan(x) - 2 * (bits > minus_zero).astype(x.dtype)", "return jnp.sign(x)"),
        "sign(-0.0) is -1": ("(bits > minus_zero)", "(bits >= minus_zero)"),
        "heaviside(0) is 1": ("(bits > 0).astype(x.dtype)", "(bits >= 0).astype(x.dtype)"),
    },
    "test_quantized_training.py": {
        "Bop flips against the gradient": ("jnp.sign(threshold - w * m)", "jnp.sign(threshold + w * m)"),
        "Bop flips on the old average": ("Rounded(_flipped(w, m, limit) - w), m, params)", "Rounded(_flipped(w, m, limit) - w), state.m, params)"),
        "Bop sends a tie to -1": ("jnp.sign(wanted + 0.5)", "jnp.sign(wanted - 0.5)"),
    },
    "test_optimizers.py": {
        "Adam corrects both moments alike": ("(count, dtype, b1, b2)", "(count, dtype, b1, b1)"),
        "Adam's count stands still": ("return updates, ScaleByAdamState(count,", "return updates, ScaleByAdamState(state.count,"),
        "RMSProp's epsilon is always outside the root": ("ops.rsqrt(spread + eps) if eps_in_sqrt", "ops.rsqrt(spread + eps) if False"),
    },
    "test_stack.py": {
        "sublayers share a key": ("return fold_in(key(), index)", "return fold_in(key(), 0)"),
        "outputs go beneath the stack": ("(parent, index)):\n        return as_stack(run(layer, given, key, beneath)) + beneath", "(parent, index)):\n        return beneath + as_stack(run(layer, given, key, beneath))"),
        "Parallel gives every sublayer the top": ("            stack = stack[layer.n_in :]\n        return from_stack(outputs)", "            pass\n        return from_stack(outputs)"),
        "Residual drops its shortcut": ("Branch(shortcut, flat[0]", "Branch(None, flat[0]"),
        "a shared layer's second use writes state": ("if binding(layer).first_use in (None, (parent, index)):", "if True:"),
        "a layer's own backward is ignored": ("if layer.has_backward and initialization is None:", "if False:"),
        "Bidirectional shares its weights": ("copy.deepcopy(forward_layer)", "forward_layer"),
    },
    "test_layers.py": {
        "local statistics update the averages": ("            if is_training:\n                self.mean_ema(", "            if True:\n                self.mean_ema("),
        "a warm-up is a step too long": ("jnp.where(counter > 0, decay, 0)", "jnp.where(counter > 1, decay, 0)"),
    },
    "test_reversible.py": {
        "a layer with a backward loses its state": ('    store(layer, "state", state)\n    return outputs', "    return outputs"),
    },
}
# fmt: on
FAULTS = {name: (file, *edit) for file, faults in TABLE.items() for name, edit in faults.items()}


class Global:
    """A ContextVar that all threads share."""

    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    def set(self, value):
        old, self.value = self.value, value
        return old

    reset = set


@functools.cache
def _sources():
    package = Path(find_spec("refnn").origin).parent
    return {path: path.read_text("utf-8") for path in package.rglob("*.py")}


def mutated(fault):
    """Return the file that a fault changes, and its new text."""
    _, old, new = FAULTS[fault]
    places = [path for path, text in _sources().items() for _ in range(text.count(old))]
    assert len(places) == 1, f"{old!r} is in {places}. Update {fault!r} in {__file__}."
    return places[0], _sources()[places[0]].replace(old, new)


def plant(fault):
    """Have Python import the changed text in place of the file."""
    path, text = mutated(fault)
    usual = SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda loader, name: (
        compile(text, path, "exec") if Path(loader.path) == path else usual(loader, name)
    )


if __name__ == "__main__":
    plant(sys.argv[1])
    os.environ["REFNN_START_METHOD"] = "fork"  # a new interpreter would lack the fault
    from refnn.cli import main

    sys.exit(main(["conform", "--backend", "reference", *sys.argv[2:]]))
