"""A file's first bytes tell what it is, whatever it is called."""

import enum
import json
import os
import re

AGAIN = "Copy or download it again."


class FileType(enum.Enum):
    """A signature, and the end of a sentence that begins "it is"."""

    # This comes first, since the length of its header may happen to spell another signature.
    SAFETENSORS = (
        rb"...[\0-\5]\0{4}\{",
        "a safetensors file. Read it with `checkpoint.load`",
    )
    LFS = (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    )
    HTML = (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)",
        "an HTML or XML page, probably from a failed download. Download the file again",
    )
    PICKLE = (  # the oldest protocols have no signature, and begin with a container or a global
        rb"\x80[\x02-\x05]|\(*(\([dl]p|[]}]q|c[\w.]+\n[\w.]+\n)",
        "a pickle. Read it with `load_haiku` or `load_trax`, which run nothing in it",
    )
    ZIP = (
        rb"PK(\x03\x04|\x05\x06)",
        "a zip archive. Read an .npz file with `load_haiku`, and a .keras file with `load_keras`",
    )
    GZIP = rb"\x1f\x8b", "compressed with gzip. Read it with `load_trax` or `load_haiku`"
    HDF5 = rb"\x89HDF", "an HDF5 file. Read it with `load_keras`"
    NPY = (
        rb"\x93NUMPY",
        "a NumPy .npy file. If it holds Trax's weights, give `load_trax` the .pkl.gz beside it",
    )

    def __init__(self, signature: bytes, description: str) -> None:
        self.signature = signature
        self.description = description


def detect(head: bytes) -> FileType | None:
    """Recognize a file by its first few hundred bytes."""
    return next((kind for kind in FileType if re.match(kind.signature, head, re.DOTALL)), None)


def instead_of(wanted: str, head: bytes) -> str:
    """Say what a file is, which begins with `head` and is not what was `wanted`."""
    if not head:
        return f"is empty. {AGAIN}"
    if kind := detect(head):
        return f"is not {wanted}: it is {kind.description}."
    if len(head) <= 8:
        return f"is truncated, or not {wanted}: all that it holds is {head!r}. {AGAIN}"
    return f"is not {wanted}, nor any file that refnn knows: it starts with {head[:16]!r}."


def diagnose(path: str, complaint: str) -> str:
    """Say what is wrong with a file of which safetensors made this `complaint`."""
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(512)
        if detect(head) is not FileType.SAFETENSORS:
            return instead_of("a refnn checkpoint", head)
        length = int.from_bytes(head[:8], "little")
        file.seek(8)
        needed = 8 + length + _data_size(file.read(length))
    if size < needed:
        return f"is truncated: it has {size:,} bytes, and needs at least {needed:,}. {AGAIN}"
    return f"is a corrupt safetensors file ({complaint:.200}). Use another copy."


def _data_size(header: bytes) -> int:
    """Return how many bytes a header promises after itself, or 0 if it makes no sense."""
    try:
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        return max(int(tensor["data_offsets"][1]) for tensor in tensors.values())
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return 0
