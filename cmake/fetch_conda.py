"""Unpack conda-forge packages into a folder: headers, a compiler, or a Python for Windows."""

import argparse
import asyncio
import json
import os
import shutil
from pathlib import Path

from rattler import Gateway, Platform, VirtualPackage, install, solve


async def fetch(prefix: str, specs: list[str], platform: Platform, no_deps: bool) -> None:
    if no_deps:  # Nothing is solved, so any machine can take the packages of any platform.
        [spec] = specs
        [matches] = await Gateway().query(["conda-forge"], [platform], [spec], recursive=False)
        if not matches:
            raise LookupError(f"conda-forge has no {spec} for {platform}")
        records = [max(matches, key=lambda record: (record.version, record.build_number))]
    else:
        records = await solve(
            ["conda-forge"],
            specs,
            platforms=[platform, "noarch"],
            virtual_packages=VirtualPackage.detect() if platform == Platform.current() else [],
        )
    await install(records, prefix, platform=platform, show_progress=False)
    if no_deps:
        copy_licence(Path(prefix))


def copy_licence(prefix: Path) -> None:
    """Into notices/. A package keeps its licence beside the files that it installs."""
    [record] = (json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json"))
    (folder := prefix / "notices" / record["name"]).mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(record["extracted_package_dir"], "info", "licenses", "LICENSE"), folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--platform", type=Platform, default=Platform.current())
    parser.add_argument("--no-deps", action="store_true")
    asyncio.run(fetch(**vars(parser.parse_args())))
    # Python's shutdown can abort while rattler's threads are still ending. Nothing is left to do.
    os._exit(0)
