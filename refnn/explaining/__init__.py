"""Ways to watch a run. None of them changes its result.

In reading order:

    inspection.py  an interpreter that shows each operation to a function
    nans.py        `debug_nans`
"""
