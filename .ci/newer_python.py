"""Print the newest Python on the PATH or in pyenv, if it is newer than the one that runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

# It must be able to make a virtual environment, and have wheels: no beta, no free-threaded build.
PROBE = """
import ensurepip, sys, sysconfig, venv
assert sys.version_info.releaselevel == "final" and sys.implementation.name == "cpython"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(*sys.version_info[:3])
"""


def version(python: Path) -> tuple[int, ...]:
    """Empty for one that won't do, such as pyenv's shim of a version that isn't selected."""
    try:
        done = subprocess.run([python, "-I", "-c", PROBE], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return () if done.returncode else tuple(map(int, done.stdout.split()))


pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]
found = [path for folder in folders for path in folder.glob("python3*")]
versions = {path: version(path) for path in found if re.fullmatch(r"python3(\.\d+)?", path.name)}
newest = max(versions, key=versions.__getitem__, default=None)
if newest and versions[newest][:2] > sys.version_info[:2]:
    print(newest)
