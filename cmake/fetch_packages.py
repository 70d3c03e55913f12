"""Install conda-forge packages into a prefix, on a machine that has no conda."""

import argparse
import asyncio
import json
import shutil
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    """Add `specs` and their dependencies to what `prefix` already holds."""
    installed = [rattler.PrefixRecord.from_path(path) for path in package_records(prefix)]
    records = await rattler.solve(
        ["conda-forge"],
        [*specs, *(f"{each.name.normalized} {each.version} {each.build}" for each in installed)],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, show_progress=False)


def package_records(prefix: Path) -> list[Path]:
    return sorted(prefix.glob("conda-meta/*.json"))


def copy_licenses(prefix: Path) -> None:
    """Put the licence texts, which conda keeps in its cache, where the bundler looks."""
    for path in package_records(prefix):
        record = json.loads(path.read_text())
        texts = Path(record["extracted_package_dir"], "info", "licenses")
        if texts.is_dir():
            shutil.copytree(texts, prefix / "share/licenses" / record["name"], dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    arguments = parser.parse_args()
    asyncio.run(install(arguments.prefix, arguments.specs))
    copy_licenses(arguments.prefix)


if __name__ == "__main__":
    main()
