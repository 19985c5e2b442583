"""A kernel is compiled twice: by NVRTC, to show that it builds for a GPU, and by g++ to run.

What passes both is kept in .emulator_cache, under a hash of everything that went into it.
"""

import ctypes
import functools
import hashlib
import io
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARCHITECTURES = ("80", "90")
NATIVE = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / ".emulator_cache"

_KERNEL_FLAGS = [
    *("-O1", "-w", "-fpermissive", "-fno-strict-aliasing", "-fno-exceptions", "-fno-gnu-unique"),
    *("-fvisibility=hidden", "-fno-asynchronous-unwind-tables"),
    # x86 forgives a misaligned address, and a GPU doesn't.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]


class EmulatorGap(NotImplementedError):
    """NVRTC takes this code and g++ doesn't. Teach native/dialect.h what it lacks."""


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def _folder():
    sources = [path.read_text() for path in sorted(NATIVE.iterdir())]
    folder = CACHE / _digest(sources, _KERNEL_FLAGS, ARCHITECTURES)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cached(name, make):
    """Return a file in the cache, which `make(path)` writes if need be, whole or not at all."""
    path = _folder() / name
    if not path.exists():
        draft = path.with_name(f"{os.getpid()}.{id(make)}.draft")
        try:
            make(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path


def _gxx(output, *arguments, source=None):
    if not shutil.which("g++"):
        raise RuntimeError("The emulated device needs g++ on the PATH.")
    command = ["g++", "-std=c++17", "-fPIC", "-pipe", *arguments, "-o", output]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    if done.returncode:
        raise EmulatorGap(done.stderr[:4000])


@functools.cache
def native(name):
    """Load native/NAME.cc. Calls hold Python's lock, so only one launch runs at a time."""
    path = _cached(f"{name}.so", lambda to: _gxx(to, "-O2", "-shared", NATIVE / f"{name}.cc"))
    return ctypes.PyDLL(str(path), mode=ctypes.RTLD_GLOBAL)


@functools.cache
def _dialect_flags():
    """The flags with which g++ reads CUDA. The dialect is precompiled, for it takes a second."""
    from cupy._core import core  # not above, since `native` is needed before CuPy is imported

    includes = [o for o in core.assemble_cupy_compiler_options(()) if o.startswith("-I")]
    flags = [*_KERNEL_FLAGS, f"-I{NATIVE}", *includes]
    header = _cached("prelude.h", lambda to: to.write_text('#include "dialect.h"\n'))
    _cached("prelude.h.gch", lambda to: _gxx(to, *flags, "-xc++-header", header))
    return [*flags, "-include", header]


def _check_with_nvrtc(source, options, names):
    from cupy.cuda import compiler

    for architecture in ARCHITECTURES:
        log = io.StringIO()
        compiler._compile_using_nvrtc_no_warning(
            source,
            (*options, "-ftz=true", "--ptxas-options=-v"),
            architecture,
            name_expressions=names,
            log_stream=log,
            cache_in_memory=True,
        )
        if re.search(r"[1-9]\d* bytes spill", log.getvalue()):
            raise RuntimeError(f"{names} spills registers on sm_{architecture}:\n{log.getvalue()}")


def build(source, options, names, symbols):
    """Return a library that exports a description of each kernel under its name in `symbols`."""
    exports = "".join(f"\nEXPORT({symbol}, {name})" for name, symbol in symbols.items())
    defines = [option for option in options if option.startswith("-D")]

    def make(path):
        flags = [*_dialect_flags(), *defines, "-shared", "-nostdlib", "-xc++", "-"]
        with ThreadPoolExecutor(1) as pool:
            host = pool.submit(_gxx, path, *flags, source=source + exports)
            _check_with_nvrtc(source, options, names)  # its complaints come first
            host.result()

    native("threads")
    return ctypes.CDLL(str(_cached(f"{_digest(source, options, exports)}.so", make)))
