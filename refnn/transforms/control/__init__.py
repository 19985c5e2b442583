"""JAX's loops and branches: operations that hold a traced body.

They know cells, and no modules. `refnn.modules.control` adds Haiku's conventions for names and
keys. In reading order:

bodies      what loops and branches share
dataflow    which of a body's outputs a derivative or a batch axis reaches
residuals   splits a body into a forward half that keeps values, and a backward half that uses them
scan        a loop with a known number of steps
call        one run of a body, as an operation
masking     runs a body on a batch of which only some rows want it
while_loop  a loop that decides when to stop
switch      one of several functions
"""
