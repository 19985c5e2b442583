"""A file is replaced whole or not at all: write beside it, flush to the disk, then rename."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield the name of a draft, which takes the place of `path` if the block succeeds.

    Missing folders are made, and a symbolic link is written through. The file keeps its
    permissions; a new one gets those of the umask. Any OSError names `path`.
    """
    try:
        target = os.path.realpath(path)
        if os.path.isdir(target) or not os.path.basename(path):
            raise OSError(errno.EISDIR, "A file's name is needed, but this is a folder's")
        if os.path.lexists(target) and not os.path.isfile(target):
            raise OSError(errno.EINVAL, "This is not a regular file, so it won't be replaced")
        folder = os.path.dirname(target)
        with suppress(FileExistsError):  # if that is a file, the next line says so more clearly
            os.makedirs(folder)
        # A whole folder, so that a writer's own temporary files are swept up with the draft.
        with tempfile.TemporaryDirectory(prefix=".refnn-saving-", dir=folder) as scratch:
            draft = os.path.join(scratch, "draft")
            open(draft, "x").close()  # shows the umask, which can't be read without setting it
            mode = os.stat(target if os.path.exists(target) else draft).st_mode
            yield draft
            with open(draft, "r+b") as file:
                os.chmod(draft, stat.S_IMODE(mode))
                os.fsync(file.fileno())
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    _flush_folder(folder)


def _flush_folder(folder: str) -> None:
    """Make the rename survive a power cut, on the systems that can flush a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
