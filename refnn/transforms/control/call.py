"""One run of a program, as one operation. A loop in Python can thus use a compiled body.

`shortcut`, if given, is a cheaper program with the same results but not the same derivatives.
"""

from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.autodiff import pull_back
from refnn.core.interpreter import Params
from refnn.core.operation import Derivatives
from refnn.transforms.batching import run_batched
from refnn.transforms.callback import Control
from refnn.transforms.jvp import push_forward


class _Call(Control):
    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        return push_forward(params["body"], args, tangents)


call_op = _Call(
    "call",
    lambda *_, body, shortcut=None: body.output_types,
    lambda gs, _, args, needed, body, shortcut=None: pull_back(body, args, needed, gs),
    batch=lambda mapped, *args, body, shortcut=None: run_batched(body, args, mapped),
    definition=lambda *args, body, shortcut=None: body(*args),
)
