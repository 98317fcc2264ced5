"""Unpack one conda-forge package into a folder, without its dependencies, for its headers."""

import argparse
import asyncio

from rattler import MatchSpec, VirtualPackage, install, solve


async def fetch(spec: str, prefix: str) -> None:
    name = MatchSpec(spec).name.normalized
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    wanted = [record for record in records if record.name.normalized == name]
    await install(wanted, prefix, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec")
    parser.add_argument("prefix")
    arguments = parser.parse_args()
    asyncio.run(fetch(arguments.spec, arguments.prefix))
