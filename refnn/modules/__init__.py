"""Contexts: how code written with objects becomes a pair of pure functions.

The ideas, in reading order:

    context.py        stores of parameters and state, which code asks for by name
    transform.py      `init` and `apply`
    hooks.py          creators, getters, setters and method interceptors
    frame.py          the scope that says where a run is
    methods.py        what a call to a module's method does
    module.py         `Module` and `name_scope`
    naming.py         how a module comes by its path
    sequence.py       a stream of random keys
    keys.py           `next_rng_key` and its family

Built on those:

    introspection.py  `get_params`, `running_init` and their kin
    pairs.py          `transform`, and other pairs with an argument dropped
    multi.py          several `apply` functions for one `init`
    abstract_init.py  running a function for its shapes
    conventions.py    what a loop or a branch does to names and keys
    control.py        `scan`, `cond`, `vmap` and their kin
    lifting.py        one transformed function inside another
    stacking.py       `layer_stack`

Types and wording: bundles.py, hook_contexts.py, protocols.py, errors.py and printing.py.
"""
