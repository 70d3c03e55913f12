"""Make private copies of oneDNN and its runtime libraries, and bind the extension to them.

A private soname gets a copy loaded, but not used: the loader binds each symbol to the first
definition in the process, and PyTorch loads its libgomp globally. GNU unique symbols likewise
tie two libstdc++ versions together. So the copies' symbols are renamed as well.

Two things stay shared on purpose. The extension itself uses the system's libstdc++, as the other
pybind11 modules that it exchanges exceptions with do. And libgcc_s keeps its symbol names, as a
process must have one unwinder: the copy only supplies what an older system's library lacks.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

PREFIX = "trainrt_"
RUNTIME_SONAMES = ("libgomp.so.1", "libstdc++.so.6", "libgcc_s.so.1")
SHARED_WITH_EXTENSION = ("libstdc++.so.6", "libgcc_s.so.1")

# Where conda, a source install and Debian keep each library's licence, under <prefix>/share.
LICENSE_PATTERNS = {
    "dnnl": ("doc/dnnl/LICENSE", "doc/dnnl/THIRD-PARTY-PROGRAMS", "doc/libdnnl*/copyright"),
    "hwy": ("licenses/libhwy/*", "licenses/highway/*", "doc/libhwy*/copyright"),
    "gomp": ("licenses/gcc-libs/*", "licenses/libgcc/*", "doc/libgomp1/copyright"),
}


def run(tool: str, *arguments: str | Path) -> str:
    """Run a tool, at the path that CMake found for it if it gave one, and return its output."""
    command = [os.environ.get(tool.upper(), tool), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def short_name(soname: str) -> str:
    return soname.removeprefix("lib").partition(".so")[0]


def private_name(soname: str) -> str:
    # The prefix comes first so that threadpoolctl, which goes by file name, leaves our libgomp be.
    return f"lib{PREFIX}{short_name(soname)}.so"


def exported_symbols(library: Path, *, weak: bool) -> set[str]:
    kinds = "TDBRi" + ("WVu" if weak else "")
    lines = run("nm", "--dynamic", "--defined-only", "--portability", library).splitlines()
    return {name.partition("@")[0] for name, kind, *_ in map(str.split, lines) if kind in kinds}


def locate(libraries: list[Path], preferred: Path) -> dict[str, Path]:
    """Map soname to file, for `libraries` and the compiler runtimes that they load."""
    found = {run("patchelf", "--print-soname", path).strip(): path for path in libraries}
    for library in libraries:
        for soname, path in re.findall(r"(\S+) => (/.*) \(0x", run("ldd", library)):
            if soname in RUNTIME_SONAMES:
                # Fetched runtimes are the newest, so they serve installed libraries too.
                fetched = preferred / soname
                found.setdefault(soname, fetched if fetched.exists() else Path(path))
    return {soname: path.resolve() for soname, path in found.items()}


def bind_to_private_copies(binary: Path, sonames: Iterable[str], symbols: Iterable[str]) -> None:
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{symbol} {PREFIX}{symbol}\n" for symbol in symbols)
        renames.flush()
        run("patchelf", "--rename-dynamic-symbols", renames.name, binary)
    replacements = [
        word for soname in sonames for word in ("--replace-needed", soname, private_name(soname))
    ]
    run("patchelf", *replacements, binary)


def copy_licenses(soname: str, library: Path, folder: Path) -> None:
    name = short_name(soname)
    for prefix in library.parents[1:3]:
        for pattern in LICENSE_PATTERNS.get(name, ()):
            for text in (prefix / "share").glob(pattern):
                (folder / name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(text, folder / name / text.name)


def copy(folder: Path, libraries: list[Path], preferred: Path, manifest: Path) -> None:
    """Fill `folder` with the private copies, and note in `manifest` what `relink` must change."""
    originals = locate(libraries, preferred)
    symbols = {
        symbol
        for soname, path in originals.items()
        if soname != "libgcc_s.so.1"
        for symbol in exported_symbols(path, weak=True)
    }
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for soname, original in originals.items():
        private = folder / private_name(soname)
        run("strip", "--strip-unneeded", "-o", private, original)
        run("patchelf", "--set-soname", private.name, private)
        # RPATH, unlike RUNPATH, takes precedence over LD_LIBRARY_PATH.
        run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", private)
        bind_to_private_copies(private, originals, sorted(symbols))
        copy_licenses(soname, original, folder / "licenses")

    # Weak symbols are standard-library templates, which the extension takes from the system.
    direct = {name: path for name, path in originals.items() if name not in SHARED_WITH_EXTENSION}
    api = [symbol for path in direct.values() for symbol in exported_symbols(path, weak=False)]
    manifest.write_text(json.dumps({"sonames": list(direct), "symbols": sorted(api)}))


def main() -> None:
    parser = argparse.ArgumentParser(description="Bundle shared libraries with the extension.")
    parser.add_argument("--manifest", type=Path, required=True)
    commands = parser.add_subparsers(dest="command", required=True)
    copy_parser = commands.add_parser("copy", help="make the private copies")
    copy_parser.add_argument("folder", type=Path)
    copy_parser.add_argument("libraries", type=Path, nargs="+")
    copy_parser.add_argument("--prefer", type=Path, required=True, help="fetched libraries")
    commands.add_parser("relink", help="bind a module to them").add_argument("module", type=Path)
    arguments = parser.parse_args()

    if arguments.command == "copy":
        copy(arguments.folder, arguments.libraries, arguments.prefer, arguments.manifest)
    else:
        bind_to_private_copies(arguments.module, **json.loads(arguments.manifest.read_text()))


if __name__ == "__main__":
    main()
