"""`refnn export` writes the cases that are data into a new folder."""

import argparse
import os
from pathlib import Path

from refnn.checkpoint.atomic import check_not_read_only, staging
from refnn.cli.paths import writing
from refnn.cli.reports import add_seed_option, refusing
from refnn.conformance.runner.errors import UsageError
from refnn.conformance.runner.export import export


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that is new or empty")
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only these cases, chosen as for `refnn conform`"
    )
    add_seed_option(parser)
    parser.add_argument(
        "--large", action="store_true", help="include the large samples, which take far more room"
    )


@refusing
def main(options: argparse.Namespace) -> int:
    """Return 0, or 2 if nothing was written."""
    folder = Path(os.path.realpath(options.folder))
    with writing(options.folder):
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{options.folder} is not empty. Name a new folder.")
        check_not_read_only(folder)
    files = export(options.k, options.seed, options.large)
    with writing(options.folder), staging(folder) as stage:
        for name, contents in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(contents)
    size, index = sum(map(len, files.values())), options.folder / "index.json"
    print(f"Wrote {len(files)} files, {size:,} bytes. Begin with {index}.")
    return 0
