"""One wrong byte can crash the HDF5 library, or make it loop. So it runs in another process."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

from refnn.checkpoint.importers import hdf5_server
from refnn.checkpoint.importers.arrays import as_value, laid_out, stored_dtype
from refnn.checkpoint.importers.sources import check_size, corrupt, quoted, truncated
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.nodes import MAX_DEPTH
from refnn.core.scope import Scope
from refnn.core.typing import PyTree

_SUPERBLOCK = 96  # bytes, after which the library knows how long the file should be


class File:
    """`groups` has each group's attributes that hold text, and `datasets` each one's type."""

    def __init__(self, server: "_Server", limit: int) -> None:
        self._server, self._limit, self._size = server, limit, 0
        index = server.answers.readline()
        if not index.endswith(b"\n"):
            raise _Ended
        self.groups: dict[str, dict[str, list[str]]]
        self.datasets: dict[str, tuple[str, list[int]]]
        self.groups, self.datasets = json.loads(index)
        if any(name.count("/") >= MAX_DEPTH for name in self.groups):
            raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels.")

    def read(self, name: str) -> PyTree:
        if name not in self.datasets:
            raise corrupt(f"it lists the weight {quoted(name)}, but doesn't have it")
        code, shape = self.datasets[name]
        dtype = stored_dtype(code)
        size = math.prod(shape) * dtype.itemsize
        self._size += size
        check_size(self._size, self._limit)
        self._server.ask(name)
        data = self._server.answers.read(size)
        if len(data) < size:
            raise _Ended
        return as_value(laid_out(data, dtype, shape, fortran=False))


class _Ended(Exception):
    """The server did, before it had answered."""


class _Server:
    """A process that has opened the file at `path`."""

    def __init__(self, path: str) -> None:
        command = [sys.executable, "-P", hdf5_server.__file__, path]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with ExitStack() as held:
            self._log = held.enter_context(tempfile.TemporaryFile())
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment
            )
            held.pop_all()
        assert self._process.stdin and self._process.stdout
        self._requests, self.answers = self._process.stdin, self._process.stdout

    def ask(self, request: str | None) -> None:
        self._requests.write(json.dumps(request).encode() + b"\n")
        self._requests.flush()

    def failure(self) -> Exception:
        self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        last = log.strip().rpartition("\n")[2]
        if not last or "Timeout (" in log:
            return corrupt(f"it made the HDF5 library {'hang' if last else 'crash'}")
        if last == "elsewhere":
            return Unreadable("has a link or a dataset that leads elsewhere, which is refused.")
        if last.startswith(("ImportError", "ModuleNotFoundError")):
            return ImportError(f"h5py is installed, but doesn't load: {last}")
        return truncated() if "truncated file" in last else corrupt(f"h5py says {quoted(last)}")

    def stop(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._log, self._process:  # closes the pipes, and waits
            pass


_idle: Scope[list[_Server] | None] = Scope("idle_servers", None)


@contextmanager
def one_server() -> Iterator[None]:
    """Within the block, a server that has read a file without an error reads the next one too.

    That saves importing h5py for each, which takes far longer than reading a small file.
    """
    idle: list[_Server] = []
    try:
        with _idle.set(idle):
            yield
    finally:
        for server in idle:
            server.stop()


@contextmanager
def opened(path: str, limit: int) -> Iterator[File]:
    """Open an HDF5 file, from which at most `limit` bytes of arrays may be read."""
    if find_spec("h5py") is None:
        raise ImportError("Keras's files need h5py. `pip install 'refnn[keras]'` gives it.")
    if os.path.getsize(path) < _SUPERBLOCK:
        raise truncated()
    # The path as it was resolved here, since /dev/stdin and its like mean nothing to the server.
    path, idle = os.path.realpath(path), _idle.get()
    server, reused = (idle.pop(), True) if idle else (_Server(path), False)
    with ExitStack() as ending:
        ending.callback(server.stop)
        try:
            if reused:
                server.ask(path)
            yield File(server, limit)
            if idle is not None:
                server.ask(None)
                if server.answers.readline() == b"\n":
                    idle.append(server)
                    ending.pop_all()
        except (_Ended, BrokenPipeError):
            raise server.failure() from None
