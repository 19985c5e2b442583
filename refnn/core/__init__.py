"""The engine. It is here to be read, in this order; each file adds one idea.

scope         a value that holds for a `with` block
errors        what the engine complains with
watching      how a debugger follows a run (safe to skip at first)
interceptors  functions that each get `next`
dtypes        which dtype a mixture gives
placement     the backend in force
interpreter   decides what an operation does
cell          the one mutable thing
array         an immutable value, with the syntax in `operators`
operation     a type rule, a derivative rule and a way to run
identities    operations that compute nothing, such as `stop_gradient`
autodiff      an interpreter that remembers, and so can differentiate
program       a straight line of operations, as data
signature     a tree of arrays without their data
static        arguments that are not traced
trace         an interpreter that writes a program down
escape        a cell that outlives its trace
composite     an operation whose meaning is a function
remat         trades memory for a second run
custom        a derivative rule of the user's own
lowering      from a program to a backend's executable
replay        runs a traced call again
jit           traces once and replays
"""
