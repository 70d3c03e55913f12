"""Formats results as Markdown."""

import statistics

from suite.contest import Result
from suite.workloads import Workload

Results = dict[Workload, list[Result]]

# A target that would take more of the machine's FMA peak than this is met by reaching this.
SUFFICIENT_SHARE = 0.8


def summary_table(results: Results, fma_peak: float | None) -> str:
    """One row a workload: each engine's median time, and trainrt against its target."""
    engines = list({result.engine.name: None for contest in results.values() for result in contest})
    rows, ratios = [], []
    for workload, contest in results.items():
        times = {result.engine.name: milliseconds(result.seconds) for result in contest}
        row = [workload.name, *(times.get(name, "") for name in engines)]
        ours = next((result for result in contest if result.engine.name == "trainrt"), None)
        ratio = speed_up(ours, contest) if ours else None
        if ours and ratio:
            share = share_of_peak(workload, ours, fma_peak) or 0
            met = ratio >= workload.target or share >= SUFFICIENT_SHARE
            row += [f"{ratio:.2f}×", f"{workload.target:g}×", "yes" if met else "no"]
            ratios.append(ratio)
        rows.append(row)

    header = ["Workload", *(f"{name} (ms)" for name in engines)]
    if ratios:
        header += ["trainrt vs fastest peer", "Target", "Met"]
        ratio = statistics.geometric_mean(ratios)
        target = statistics.geometric_mean(workload.target for workload in results)
        rows.append(["Geometric mean", *[""] * len(engines), f"{ratio:.2f}×", f"{target:.2f}×", ""])
    return markdown(header, rows)


def detail_table(results: Results, fma_peak: float | None) -> str:
    """One row for each workload and engine."""
    header = ["Workload", "Engine", "Step (ms)", "Range of rounds", "vs fastest peer", "FMA peak"]
    header += ["Import (s)", "First step (s)", "Peak memory (MB)", "Settings"]
    rows = []
    for workload, contest in results.items():
        for result in contest:
            ratio, share = speed_up(result, contest), share_of_peak(workload, result, fma_peak)
            turns, startup = result.turn_medians, result.startup
            settings = ", ".join(f"{name}={value}" for name, value in result.settings.items())
            rows.append(
                [
                    workload.name,
                    result.engine.name,
                    milliseconds(result.seconds),
                    f"{milliseconds(min(turns))}–{milliseconds(max(turns))}",
                    f"{ratio:.2f}×" if ratio else "",
                    f"{share:.0%}" if share else "",
                    f"{startup.import_seconds:.2f}",
                    f"{startup.first_step_seconds:.3f}",
                    f"{result.peak_memory / 1e6:.0f}",
                    "; ".join(filter(None, [settings, startup.caveat])),
                ]
            )
    return markdown(header, rows)


def speed_up(result: Result, contest: list[Result]) -> float | None:
    peers = [other.seconds for other in contest if other.engine.is_peer]
    return min(peers) / result.seconds if peers else None


def share_of_peak(workload: Workload, result: Result, fma_peak: float | None) -> float | None:
    flops = workload.model.step_flops(workload.input_shape)
    return flops / result.seconds / (fma_peak * 1e9) if fma_peak else None


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )
