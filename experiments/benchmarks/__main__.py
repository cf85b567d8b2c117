"""Time jaxplan beside hand-written JAX, on the default device, and print Markdown tables."""

import argparse
from pathlib import Path

from experiments.benchmarks import chart, main_job, memory, tables
from experiments.benchmarks.device import CASES, run_case
from experiments.benchmarks.process import first_use_seconds, in_fresh_process, machine
from experiments.benchmarks.timing import EFFORT

_REPORTS = {"memory": memory.report, "main_job": main_job.report}


def main() -> None:
    names = [*CASES, *_REPORTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--chart", type=Path, help="an image file to draw the results in")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {min(unknown)!r}")
    if options.quick:
        EFFORT.rounds, EFFORT.seconds = 1, 0.0
    # This process starts no backend of JAX, which would take an accelerator's memory.
    title = in_fresh_process(machine)
    print(f"{title}. Each cell: warm time, compile time, temporary memory.")
    print(
        "Compiles are cold, with no persistent cache. They leave out what a process pays once, to "
        f"import llvmlite and check a first kernel: {in_fresh_process(first_use_seconds):.2f} s."
    )
    results = {}
    for name in options.cases or names:
        if name in CASES:
            results[name] = in_fresh_process(run_case, name)
            text = tables.table(results[name])
        else:
            text = in_fresh_process(_REPORTS[name], options.quick)
        print(f"\n{name}\n\n{text}", flush=True)
    if results:
        print(f"\nsummary\n\n{tables.summary(results)}")
    if results and options.chart:
        chart.draw(results, title, options.chart)


if __name__ == "__main__":
    main()
