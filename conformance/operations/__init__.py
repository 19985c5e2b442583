"""What it takes to judge a kernel: inputs, the right answer, and how far from it is still right.

makers       small functions that each make one argument
recipes      the table of the calls that each operation is tried on
samples      those calls with data in them, in each dtype and memory layout
bounds       the truth of a call, and its derived error bound
oracles      each operation again, in plain Python, so that the reference isn't its own judge
recorded     the samples that have answers recorded from JAX
checks       runs a sample on a backend, eagerly and compiled, and compares
bias         the mean error of many long sums
derivatives  finite differences, of any order
batching     `vmap`, against the truth of each row
"""
