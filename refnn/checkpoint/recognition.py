"""When a file won't open, its first bytes usually tell what it is instead."""

import json
import os
import re

_MAX_HEADER = 100_000_000  # safetensors' own limit

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "an HTML or XML page, probably from a failed download. Download the file again"
    ),
    rb"\x80[\x02-\x05]": "a pickle, which `load` never runs",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive, such as an .npz, .keras or PyTorch file",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy .npy file. Read it with `numpy.load`",
}


def diagnose(path: str, complaint: str) -> str:
    """Say what is wrong with a file of which safetensors made this `complaint`."""
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(512)
        length = int.from_bytes(head[:8], "little")
        # This comes first, since a header's length may happen to spell a signature.
        if head[8:9] == b"{" and length <= _MAX_HEADER:
            file.seek(8)
            needed = 8 + length + _data_size(file.read(length))
            if size < needed:
                return (
                    f"is truncated: it has {size:,} bytes, and needs at least {needed:,}. Copy or "
                    "download it again."
                )
            return f"is a corrupt safetensors file ({complaint:.200}). Use another copy."
    if not head:
        return "is empty. Copy or download it again."
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            return f"is not a refnn checkpoint: it is {kind}."
    if size <= 8 and length <= _MAX_HEADER:
        return f"is truncated: it has only {size} bytes. Copy or download it again."
    return f"is not a refnn checkpoint, nor any safetensors file: it starts with {head[:16]!r}."


def _data_size(header: bytes) -> int:
    """Return how many bytes a header promises after itself, or 0 if it makes no sense."""
    try:
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        return max(int(tensor["data_offsets"][1]) for tensor in tensors.values())
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return 0
