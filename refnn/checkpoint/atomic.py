"""Files appear whole or not at all: write them aside, flush them to the disk, then rename."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose contents move into `folder` if the block succeeds.

    Folders move before files, so an index appears after what it lists.
    """
    with suppress(FileExistsError):  # if that is a file, the next line says so more clearly
        folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix=".refnn-saving-", dir=folder) as name:
        stage = Path(name)
        yield stage
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in sorted(stage.iterdir(), key=Path.is_file):
            path.replace(folder / path.name)
    with suppress(OSError):  # to survive a power cut, on the systems that can flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield the name of a temporary file, which takes the place of `path` if the block succeeds.

    Missing folders are made, and a symbolic link is written through. The file keeps its
    permissions; a new one gets those of the umask. Any OSError names `path`.
    """
    try:
        target = Path(os.path.realpath(path))
        if target.is_dir() or not os.path.basename(path):
            raise OSError(errno.EISDIR, "A file's name is needed, but this is a folder's")
        if os.path.lexists(target) and not target.is_file():
            raise OSError(errno.EINVAL, "This is not a regular file, so it won't be replaced")
        check_not_read_only(target)
        with staging(target.parent) as stage:
            temporary = stage / target.name
            temporary.touch()  # shows the umask, which can't be read without setting it
            mode = (target if target.exists() else temporary).stat().st_mode
            yield str(temporary)
            temporary.chmod(stat.S_IMODE(mode) | stat.S_IWUSR)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def check_not_read_only(path: Path) -> None:
    """Raise PermissionError if `path` is protected. A rename wouldn't ask, and nor would root."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        reason = "It is read-only. Make it writable, or name another"
        raise PermissionError(errno.EACCES, reason, str(path))
