"""The predator-prey fit as a whole command, with kernels and without. Linux only."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxplan as jp
from experiments.benchmarks.sweeps import JAXPLAN, measure, workspace
from experiments.benchmarks.tables import markdown

_CONFIG = str(Path(__file__).parents[2] / "configs" / "predator_prey.yaml")
_BACKENDS = ("auto", "xla")


def _data() -> list[str]:
    """The override for the Hudson's Bay table, if it is at hand."""
    folder = os.environ.get("JAXPLAN_REFERENCE_DATA")
    file = Path(folder or "", "lynx_hare", "hudson-bay-lynx-hare.csv").resolve()
    return [f"data.file={file}"] if folder and file.is_file() else []


def _row(folder: Path, overrides: Sequence[str], starts: int, rounds: int) -> list[str]:
    seconds: dict[str, list[float]] = {name: [] for name in _BACKENDS}
    losses = {}
    for turn in range(rounds):
        for name in _BACKENDS:
            out = folder / f"{name}-{starts}-{turn}"
            command = "run", _CONFIG, *overrides, f"sweep.seeds={starts}", "--out", str(out)
            seconds[name].append(measure(folder, *JAXPLAN, *command, JAXPLAN_BACKEND=name).seconds)
            losses[name] = float(jp.load(out).best().output("loss"))
    np.testing.assert_allclose(losses["auto"], losses["xla"], rtol=1e-6)
    ours, on_xla = map(statistics.median, seconds.values())
    times = f"{ours:.2f} s", f"{on_xla:.2f} s", f"{on_xla / ours:.2f}×"
    return [f"{starts:,}", *times, f"{losses['auto']:.6f}"]


def report(quick: bool) -> str:
    overrides = _data()
    sizes = [(64, 1)] if quick else [(32_768, 1), (64, 3)]
    with workspace() as folder:
        rows = [_row(folder, overrides, starts, rounds) for starts, rounds in sizes]
        command = "plan", _CONFIG, *overrides, f"sweep.seeds={sizes[0][0]}"
        plan = measure(folder, *JAXPLAN, *command, JAXPLAN_BACKEND="auto").stdout
    data = "Hudson's Bay" if overrides else "synthetic"
    table = markdown(["starts", "default", "JAXPLAN_BACKEND=xla", "speed", "best loss"], rows)
    loops = plan.rpartition("\n\n")[2].rstrip()
    return f"On the {data} table. Each command starts with an empty cache.\n\n{table}\n\n{loops}"
