"""Results in formats for other programs."""

import json
import math
from typing import Any, TextIO

from jaxplan.sweep.results import Results, outline


def write_json(results: Results, stream: TextIO) -> None:
    """A list with one trial on each line. JSON has no NaN or infinity, so they are null."""
    lines = [
        json.dumps(
            {
                "id": trial.id,
                "params": _valid(trial.params),
                "seed": trial.seed,
                "status": trial.status,
                "outputs": _valid(outline(trial)),
                "error": trial.error,
            }
        )
        for trial in results
    ]
    stream.write("[\n" + ",\n".join(lines) + "\n]\n")


def _valid(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list):
        return [_valid(item) for item in value]
    if isinstance(value, dict):
        return {key: _valid(item) for key, item in value.items()}
    if isinstance(value, complex):
        return {"real": _valid(value.real), "imag": _valid(value.imag)}
    return str(value)
