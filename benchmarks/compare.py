"""Time training steps in trainrt, PyTorch and JAX, and print Markdown tables.

Needs the `bench` extra. Run it with nothing else running.
"""

import argparse
import logging
import os
import sys

from suite.chart import draw_chart
from suite.contest import LossMismatchError, run_contest
from suite.engines import ENGINES
from suite.report import detail_table, summary_table
from suite.session import Session
from suite.worker import Worker
from suite.workloads import SUITE, WORKLOADS


def parse_arguments(cpus: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=SUITE)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=cpus, help="default: every available CPU")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each engine")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a turn")
    parser.add_argument("--chart", help="a picture file to draw the speed-ups in; needs matplotlib")
    arguments = parser.parse_args()
    if not 1 <= arguments.threads <= cpus:
        parser.error(f"--threads must be between 1 and {cpus}, the number of available CPUs")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    cpus = sorted(os.sched_getaffinity(0))
    arguments = parse_arguments(len(cpus))
    threads = arguments.threads
    # The engines' processes inherit this, so all get the same CPUs, whatever pools they start.
    os.sched_setaffinity(0, cpus[:threads])
    engines = [engine for name, engine in ENGINES.items() if name in arguments.engines]

    results, fma_peak = {}, 0.0
    for name in arguments.workloads:
        logging.info("Timing %s", name)
        workload = WORKLOADS[name]
        if not all(engine.is_peer for engine in engines):
            # The best of many readings: one taken in a slow spell would flatter every share of it.
            with Worker() as worker:
                fma_peak = max(fma_peak, worker.call(Session.fma_peak, threads))
        try:
            results[workload] = run_contest(
                workload, engines, threads, arguments.rounds, arguments.seconds
            )
        except LossMismatchError as error:
            sys.exit(str(error))

    print(f"Threads: {threads}." + (f" FMA peak: {fma_peak:.0f} GFLOP/s." if fma_peak else ""))
    print(f"\n{summary_table(results, fma_peak)}\n\n{detail_table(results, fma_peak)}")
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
