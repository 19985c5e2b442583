"""Contexts: how code written with objects becomes a pair of pure functions.

In reading order:

    store.py       values filed by module path and name
    sequence.py    a stream of random keys
    naming.py      how a module comes by its path
    context.py     the stores and keys of one run, and the frame that says where the run is
    hooks.py       creators, getters, setters and method interceptors
    parameters.py  `get_parameter`, `get_state` and `set_state`
    keys.py        `next_rng_key` and its family
    errors.py      how an error comes to name its module
    methods.py     what a call to a module's method does
    module.py      `Module` and `name_scope`
    printing.py    a module's `repr`
    transform.py   `init` and `apply`
    rehearsal.py   running a function without consequences
    conventions.py what a loop or a branch does to names and keys
    control.py     `scan`, `cond`, `vmap` and their kin
    lifting.py     one transformed function inside another
    stacking.py    `layer_stack`
    multi.py       several `apply` functions for one `init`
    protocols.py   types for annotations
"""
