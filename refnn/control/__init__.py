"""Transformations that hold a traced body: loops, branches and `vmap`.

They know about cells, and nothing about modules. `refnn.modules.control` adds Haiku's conventions
for names and keys, and has the public functions. In reading order:

bodies     what loops and branches share
batching   rewrites a program to work on many rows at once
scanning   a loop with a known number of steps
looping    a loop that decides when to stop
branching  one of several functions
mapping    `vmap`
"""
