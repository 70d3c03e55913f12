"""Times whole jobs beside PyTorch: gradients of inputs, inference, start-up, changing shapes."""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

from suite.library import Library, Torch


def measure_here(case: str, package: str, threads: int) -> None:
    library = (Torch if package == "torch" else Library)(package)
    if threads:
        library.rt.set_num_threads(threads)
    # Only now, so that importing NumPy has counted towards the library's own import.
    from suite.scenario_cases import CASES

    seconds = CASES[case](library)
    print(seconds, re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(case: str, package: str, threads: int = 0) -> tuple[float, float]:
    """Seconds and peak megabytes, from a new process."""
    command = [sys.executable, __file__, "--child", case, package, str(threads)]
    seconds, kilobytes = subprocess.check_output(command, text=True).split()
    return float(seconds), int(kilobytes) * 1024 / 1e6


def main() -> None:
    from suite.report import markdown, milliseconds
    from suite.scenario_cases import CASES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help=f"matches among {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    options = parser.parse_args()
    rows = []
    for case in filter(re.compile(options.pattern).search, CASES):
        # PyTorch is often faster on one thread, and gets whichever is better.
        engines = [("trainrt", 0), ("torch", 0), ("torch", 1)]
        rounds = [[measure(case, *engine) for engine in engines] for _ in range(options.rounds)]
        ours, *peers = (statistics.median_low(results) for results in zip(*rounds, strict=True))
        peer = min(peers)
        times = [milliseconds(ours[0]), milliseconds(peer[0]), f"{peer[0] / ours[0]:.1f}×"]
        rows.append([case, *times, f"{ours[1]:.0f}", f"{peer[1]:.0f}"])
    header = [
        "Scenario",
        "trainrt (ms)",
        "PyTorch (ms)",
        "Speed-up",
        "trainrt (MB)",
        "PyTorch (MB)",
    ]
    print(markdown(header, rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure_here(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
