"""The engine. It is here to be read, in this order; each file adds one idea.

scope         a value that holds for a `with` block
dtypes        what an array may hold; `promotion` says what a mixture gives
placement     the backend in force
array         an immutable value, with its syntax in `operators` and the ways out in `conversions`
operation     a type rule, derivative rules and a way to run
interpreter   decides what an operation does
cell          the one mutable thing
identities    operations that compute nothing, such as `stop_gradient`
autodiff      an interpreter that remembers, and so can differentiate
abstract      an interpreter that only works out types
interceptors  functions that each get `next`

So `x + y` calls the operation `add`, which hands itself to the interpreter in force. The plain one
asks the backend for a kernel, runs it on the two buffers, and wraps the result in an Array.

Some words are defined outside this package:

backend       keeps data in *buffers*, such as NumPy arrays, and has *kernels* that compute on them
type          an `ArrayType`: a shape, a dtype, and whether it is *weak*, as a Python number is
tree          nested tuples, lists and dicts, usually with arrays as leaves; annotated `PyTree`
trace         an interpreter that writes the operations down as a *program*, and runs none
jit           traces a function once, and runs the compiled program on later calls

`errors` and `typing` hold names. Leave `threads` for last: it only turns a gradient that would be
lost to another thread into an error. Go on with `refnn.transforms`.
"""
