"""Ways to watch a run. None of them changes its result.

In reading order:

    history.py       a watcher that keeps the announced steps, as a tree
    wording.py       values as short text, and text that shows well anywhere
    explanation.py   `explain` tells that tree
    inspection.py    an interpreter that shows each operation to a function
    nans.py          `debug_nans`
    placeholders.py  runs a model without data, for the rest:
    summary.py       `eval_summary` lists the modules in a history
    tables.py        `tabulate`
    graphs.py        `to_dot`
"""

from refnn.explaining.explanation import explain
from refnn.explaining.graphs import to_dot
from refnn.explaining.nans import debug_nans
from refnn.explaining.summary import eval_summary
from refnn.explaining.tables import tabulate

__all__ = ["debug_nans", "eval_summary", "explain", "tabulate", "to_dot"]
