"""The compiler: a few passes, each from a program to a program, and then code generation.

The passes change where and when a number is computed, never its formula. Only a sum may round
differently, since the order of its terms follows the layout of its argument.

    peephole           replaces a few neighbouring steps by cheaper ones
    horizontal_fusion  runs alike fusions on small arrays as one
    tiling             runs a fusion on large arrays tile by tile, or a few images at a time
    specialization     calls NumPy directly where the shapes leave a kernel nothing to decide
    scheduling         starts products in the background, if their results can wait
    planning           gives each value its place in `memory`
    codegen            writes one Python function

The passes write their programs with `builder`.
"""

from collections.abc import Callable

from refnn.backends.cpu.compiler.codegen import generate
from refnn.backends.cpu.compiler.horizontal_fusion import fuse_horizontally
from refnn.backends.cpu.compiler.peephole import PEEPHOLES
from refnn.backends.cpu.compiler.scheduling import gains_from_threads, schedule
from refnn.backends.cpu.compiler.specialization import specialize
from refnn.backends.cpu.compiler.tiling import tile, tile_images
from refnn.backends.cpu.kernels import BARE
from refnn.backends.cpu.kernels.threads import instead_of_blas
from refnn.backends.interface import Executable, Kernel
from refnn.backends.program import Program


def compile_program(program: Program, is_built_in: Callable[[str, Kernel], bool]) -> Executable:
    """A subclass may have replaced some kernels, which `is_built_in` tells."""
    steps = [
        step._replace(kernel=BARE[step.op])
        if is_built_in(step.op, step.kernel)
        else step._replace(op="foreign")  # so that no pass assumes anything about it
        for step in program.steps
    ]
    program = program.replace(steps=steps)
    for improve in (*PEEPHOLES, fuse_horizontally, tile_images, tile, specialize):
        program = improve(program)
    if gains_from_threads(program):
        return instead_of_blas(generate(schedule(program)))
    return generate(program)
