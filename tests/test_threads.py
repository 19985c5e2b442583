"""Scopes on a Python whose threads inherit their starter's context, and on one where they don't."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, contextvars, sys, threading
from concurrent.futures import ThreadPoolExecutor
from refnn.core.scope import Scope

ours, theirs = Scope("ours", 0), contextvars.ContextVar("theirs", default=0)
inherits = getattr(sys.flags, "thread_inherit_context", 0)

async def in_a_task():
    return ours.get()

theirs.set(1)
with ours.set(1), ThreadPoolExecutor(1) as pool:
    assert pool.submit(asyncio.run, in_a_task()).result() == 0
    assert pool.submit(ours.get).result() == 0
    assert pool.submit(theirs.get).result() == inherits
    assert pool.submit(contextvars.copy_context().run, ours.get).result() == 1
    assert asyncio.run(in_a_task()) == asyncio.run(asyncio.to_thread(ours.get)) == 1
    if sys.version_info >= (3, 14):
        seen, context = [], contextvars.copy_context()
        thread = threading.Thread(target=lambda: seen.append(ours.get()), context=context)
        thread.start()
        thread.join()
        assert seen == [1]
"""


@pytest.mark.parametrize("inherit", [0, 1])  # before 3.14 the option does nothing
def test_a_thread_gets_scopes_only_when_they_are_handed_to_it(inherit):
    command = [sys.executable, "-X", f"thread_inherit_context={inherit}", "-c", PROGRAM]
    assert subprocess.run(command, timeout=120).returncode == 0
