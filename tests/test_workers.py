"""A backend that crashes, hangs or spoils its device loses one case, however workers start."""

import contextlib
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest

from refnn import backends, conformance
from refnn.backends import registry
from refnn.conformance.runner.workers import start_method

POSIX = os.name == "posix"
posix_only = pytest.mark.skipif(not POSIX, reason="Windows has no such signal")
# Three cases that are quick to collect, of which only the second adds.
THREE = "test_scopes.py and (innermost or ends_a_transformation and grad or new_thread)"
ONE_LOST = ["passed", "failed", "passed"]


@pytest.fixture(params=["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def method(request, monkeypatch):
    monkeypatch.setenv("REFNN_START_METHOD", request.param)


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setenv("REFNN_START_METHOD", "spawn")


class Moody(backends.Backend):
    """Misbehaves when it is to add."""

    name = "moody"

    def __init__(self, misbehave):
        self.misbehave = misbehave

    def kernel(self, op):
        return (lambda x, y: self.misbehave()) if op == "add" else None


def last_words():
    os.write(2, b"out of luck\n")
    os._exit(3)


def asleep():
    time.sleep(600)


def deaf():
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    time.sleep(600)


def raising(name):
    return lambda: signal.raise_signal(getattr(signal, name))


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        pytest.param(raising("SIGSEGV"), "Crashed.*at test_scopes.py:", id="segfault"),
        pytest.param(last_words, "status 3.\nout of luck", id="exit"),
        pytest.param(asleep, "Hung" + ".*at test_scopes.py:.*sleep" * POSIX, id="hang"),
    ],
)
def test_a_crash_or_a_hang_loses_one_case(method, misbehave, message):
    assert_loses_one_case(misbehave, message)


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        pytest.param(raising("SIGKILL"), "Crashed: signal 9", id="killed", marks=posix_only),
        pytest.param(sys.exit, "SystemExit", id="sys.exit"),
        pytest.param(deaf, "Hung", id="deaf"),
        pytest.param(lambda: None, "test_scopes.py", id="None"),
        pytest.param(lambda: "garbage", "test_scopes.py", id="text"),
    ],
)
def test_other_misbehaviour_loses_one_case(misbehave, message):
    assert_loses_one_case(misbehave, message)


def assert_loses_one_case(misbehave, message):
    timeout = 3 if "Hung" in message else 60
    cases = conformance.run(Moody(misbehave), k=THREE, timeout=timeout).cases
    assert [case.outcome for case in cases] == ONE_LOST
    assert re.search(message, cases[1].message, re.S)


class Sticky(Moody):
    """Like CUDA after an illegal access, it fails every call for the rest of its process."""

    spoiled = False

    def __init__(self):
        super().__init__(self.spoil)

    def spoil(self):
        self.spoiled = True

    def from_host(self, array):
        if self.spoiled:
            raise RuntimeError("an illegal memory access was encountered")
        return array


def test_the_case_after_a_fault_on_the_device_gets_a_fresh_worker(method):
    cases = conformance.run(Sticky(), k=THREE, workers=1).cases
    assert [case.outcome for case in cases] == ONE_LOST
    assert "left the device unusable: RuntimeError: an illegal memory access" in cases[1].message


def test_a_backend_that_crashes_while_it_loads_cannot_run(method, tmp_path, monkeypatch):
    (tmp_path / "doomed.py").write_text("import os\nos.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(backends.BackendUnavailableError, match=r"at doomed.py:2: os.abort\(\)"):
        conformance.run("doomed:backend")


def test_one_seed_gives_one_report_however_many_workers_there_are(method):
    reports = [conformance.run(["cpu", Moody(dict)], k="test_scopes.py", workers=n) for n in (0, 2)]
    assert len({report.to_json() for report in reports}) == 1


def test_fail_fast_leaves_no_worker(method):
    cases = conformance.run(Moody(dict), k=THREE, fail_fast=True).cases
    assert [case.outcome for case in cases] == ONE_LOST[:2]
    assert not multiprocessing.active_children()


def test_nothing_forks_on_macos_or_beside_a_framework(monkeypatch):
    monkeypatch.delenv("REFNN_START_METHOD", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        assert start_method() == "spawn"
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert start_method() == "spawn"
    monkeypatch.setenv("REFNN_START_METHOD", "thread")
    with pytest.raises(ValueError, match="REFNN_START_METHOD must be .*spawn, not 'thread'"):
        start_method()


def test_a_registered_backend_reaches_a_spawned_worker(spawning, monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "moody", Moody(last_words))
    cases = conformance.run("moody", k=THREE).cases
    assert [case.outcome for case in cases] == ONE_LOST
    assert cases[1].rerun.startswith("refnn conform --backend moody")


def test_an_instance_that_cannot_be_sent_runs_here_unless_workers_are_demanded(spawning):
    backend = Moody(threading.Lock().locked)
    assert [case.outcome for case in conformance.run(backend, k=THREE).cases] == ONE_LOST
    with pytest.raises(ValueError, match="(?s)can't be sent to a worker.*lock.*workers=0"):
        conformance.run(backend, k=THREE, workers=1)


SCRIPT = """
import os
import refnn
from refnn import conformance

class Mine(refnn.backends.Backend):
    name = "mine"

    def kernel(self, op):
        return lambda *args, **params: os._exit(1)

print(conformance.run(Mine(), k=K).summary["failed"])
"""


def test_a_script_runs_once_and_its_classes_reach_a_spawned_worker(spawning, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.replace("K", repr(f"{THREE} and grad")))
    assert json.loads(subprocess.check_output([sys.executable, tmp_path / "script.py"])) == 1


STUCK = """
import socket, time
from refnn import backends

class Stuck(backends.Backend):
    name = "stuck"

    def kernel(self, op):
        return lambda *args, **params: (socket.create_connection(ADDRESS), time.sleep(600))
"""


@pytest.mark.parametrize("interrupt", [pytest.param(True, marks=posix_only), False])
def test_a_run_that_is_stopped_leaves_no_worker(method, tmp_path, interrupt):
    command = [sys.executable, "-m", "refnn", "conform", "--backend", "stuck:Stuck", "-k", THREE]
    heeding = (lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) if interrupt else None
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
        "preexec_fn": heeding,
    }
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        Path(tmp_path, "stuck.py").write_text(STUCK.replace("ADDRESS", repr(server.getsockname())))
        with subprocess.Popen(command, **options) as run, server.accept()[0] as worker:
            run.send_signal(signal.SIGINT) if interrupt else run.kill()
            assert run.wait() == 130 or not interrupt
            worker.settimeout(60)
            with contextlib.suppress(ConnectionResetError):  # which is how it ends on Windows
                assert worker.recv(1) == b""
