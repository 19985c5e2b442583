"""The compiler: a few passes, each from a program to a program, and then assembly.

The passes change where and when a number is computed, never its formula. Only a sum may round
differently, since the order of its terms follows the layout of its argument.

    rectifiers  pools before relu, where there is less to rectify
    sharing     runs alike chains on small arrays as one
    blocking    runs a chain on large arrays block by block, in cache
    shortcuts   calls NumPy directly where the shapes leave a kernel nothing to decide
    assembly    plans the memory, and writes one Python function
"""

from collections.abc import Mapping

from refnn.backends.cpu.assembly import assemble
from refnn.backends.cpu.blocking import run_in_blocks
from refnn.backends.cpu.kernels import BARE
from refnn.backends.cpu.rectifiers import rectify_late
from refnn.backends.cpu.sharing import share_calls
from refnn.backends.cpu.shortcuts import take_shortcuts
from refnn.backends.interface import Executable, Kernel
from refnn.backends.program import Program


def compile_program(program: Program, own: Mapping[str, Kernel]) -> Executable:
    """`own` has the kernels that are this backend's. A subclass may have replaced some."""
    steps = [
        step._replace(kernel=BARE[step.op])
        if step.kernel is own.get(step.op)
        else step._replace(op="foreign")  # so that no pass assumes anything about it
        for step in program.steps
    ]
    program = program.replace(steps=steps)
    for improve in (rectify_late, share_calls, run_in_blocks, take_shortcuts):
        program = improve(program)
    return assemble(program)
