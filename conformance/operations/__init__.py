"""What it takes to judge a kernel: inputs, the right answer, and how far from it is still right.

entries      the table: each operation's recipe, oracle, bound and equivalent in JAX
entry        what one entry holds
makers       small functions that each make one argument
recipes      what the calls that an operation is tried on are written in
loops        what oracles are written in
errors       what bounds are written in
samples      a recipe's calls with data in them, in each dtype and memory layout
bounds       the truth of a call, and its derived error bound
oracles      asks an operation's oracle, so that the reference isn't its own judge
recorded     the samples that have answers recorded from JAX
checks       runs a sample on a backend, eagerly and compiled, and compares
bias         the mean error of many long sums
derivatives  both modes, against finite differences and against each other
batching     `vmap`, against the truth of each example
"""
