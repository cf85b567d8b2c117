"""Replying to a suspended trial."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxplan.core.errors import ConfigError, StoreError, suggest
from jaxplan.core.words import is_truth_word, spelt_out
from jaxplan.store import questions
from jaxplan.store.resuming.states import gather_state
from jaxplan.store.sweeps import Sweep, SweepFolder
from jaxplan.sweep.config.document import plain, scalar
from jaxplan.sweep.config.layers import read_values
from jaxplan.sweep.config.origin import Origin


def read_answer(text: str) -> Any:
    """A number, a bool, or YAML in brackets or quotes. Anything else is text, commas and all."""
    place = Origin(f"answer {text!r}", Path())
    if not text.startswith(("[", "{", '"', "'")):
        values = [plain(scalar(text, place))]
    else:
        values = plain(read_values(text, place))
    for word in filter(is_truth_word, jax.tree.leaves(values)):
        if f'"{word}"' not in text and f"'{word}'" not in text:
            raise place.error(
                f"{word} is text, and Python takes any text for true.",
                f"Write {spelt_out(word)}. For the text itself, write '\"{word}\"'.",
            )
    return values[0] if len(values) == 1 else values


def keep_answer(folder: Path, id: str, value: Any) -> tuple[Sweep, str] | None:
    """Store the answer. `id` is a question's, a trial's, or the start of either.

    Gives the run and the trial that can now go on, if the question was a trial's.
    """
    SweepFolder(folder).close()  # To write would be to create one.
    with SweepFolder(folder, write=True) as parts:
        store = parts.store
        asking = {run for part in parts.others for run, _ in questions.pending(part)}
        gather_state(parts, asking.__contains__)  # A shard's trial goes on in the main store.
        waiting = questions.pending(store)
        asked = [(run, q) for run, q in waiting if run.startswith(id) or q.id.startswith(id)]
        if not asked or not id:
            # A repeated answer is ignored, whether it names the trial or the question.
            if any(parts.find_outcomes([id])):
                return None
            with suppress(StoreError):
                questions.answer(store, id, value)
                return None
            fix = suggest(id, dict.fromkeys(run for run, _ in waiting), "trials waiting")
            raise ConfigError(f"no trial or question {id!r} is waiting for an answer.", fix)
        if len(asked) > 1:
            listed = "; ".join(f"{question.id} ({question.prompt})" for _, question in asked[:5])
            raise ConfigError(f"{id!r} matches {len(asked)} questions.", f"Name one: {listed}.")
        [(trial, question)] = asked
        questions.answer(store, question.id, value)
        for outcome in parts.find_outcomes([trial]):
            if sweep := parts.find_run(outcome.codec.decode(outcome.notes)["run"]):
                return sweep, trial
    return None
