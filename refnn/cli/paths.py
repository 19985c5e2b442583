"""The files that the conformance commands are given: modules to import, and reports to write."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from refnn.checkpoint.atomic import check_not_read_only, replacing
from refnn.conformance.runner.errors import UsageError


def search_here(*names: str | None) -> None:
    """Let a `module:attribute` be in the current folder, as work in the making usually is."""
    if any(":" in name for name in names if name) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def check_writable(paths: list[Path], keep: Iterable[str] = ()) -> None:
    """Refuse now what would otherwise be refused after a whole run, or would replace an input."""
    taken = {os.path.realpath(path) for path in keep}
    for path in paths:
        if os.path.realpath(path) in taken:
            raise UsageError(f"{path} is named twice. Give each report its own file.")
        taken.add(os.path.realpath(path))
        with writing(path):
            if path.is_dir():
                raise UsageError(f"Can't write to {path}: it is a folder. Name a file.")
            check_not_read_only(path)
            if not _is_stream(path):
                tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()


def write(path: Path, text: str) -> None:
    """Whoever reads `path` sees the old text or the whole of the new one."""
    with writing(path):
        if _is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        with replacing(str(path)) as temporary:
            Path(temporary).write_text(text, encoding="utf-8")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into a message for the user."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Can't write to {path}: {error.strerror}.") from error


def _is_stream(path: Path) -> bool:
    """A pipe or a device is to be written to, not replaced."""
    return path.exists() and not path.is_file()
