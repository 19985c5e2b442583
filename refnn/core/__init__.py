"""The engine. It is here to be read, in this order; each file adds one idea.

scope         a value that holds for a `with` block
interceptors  functions that each get `next`
dtypes        what an array may hold; `promotion` says what a mixture gives
placement     the backend in force
interpreter   decides what an operation does
cell          the one mutable thing
array         an immutable value, with its syntax in `operators` and the ways out in `conversions`
operation     a type rule, derivative rules and a way to run
identities    operations that compute nothing, such as `stop_gradient`
abstract      an interpreter that only works out types
autodiff      an interpreter that remembers, and so can differentiate

`errors` and `typing` hold names, and `threads` is about work that is handed to another thread.
Go on with `refnn.transforms`.
"""
