"""The seam between a sweep's driver and whatever runs its lanes. All that crosses it pickles."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from jaxplan.control.setting import backend, current_backend
from jaxplan.core.numerics import Numerics, current_numerics, using_numerics
from jaxplan.sweep.experiment import Source
from jaxplan.sweep.identity import Likeness
from jaxplan.sweep.ranking import unfinished_notes
from jaxplan.sweep.schema import Settings


class Mode(NamedTuple):
    """The settings that a sweep's trials run under. Each thread has its own, so must enter them."""

    precision: str
    backend: str
    numerics: Numerics

    @classmethod
    def of(cls, settings: Settings) -> "Mode":
        """The config's precision, with the other settings of the calling thread."""
        return cls(str(settings.precision), current_backend(), current_numerics())

    @contextmanager
    def entered(self) -> Iterator[None]:
        is_wide = self.precision == "float64"
        with jax.enable_x64(is_wide), backend(self.backend), using_numerics(self.numerics):
            yield


@dataclass(frozen=True, eq=False)
class Recipe:
    """What is needed to compile one group of trials, anywhere."""

    key: str
    """Equal for recipes that one executable serves."""
    source: Source
    arguments: dict[str, Any]
    """For the experiment's function."""
    mode: Mode
    shared: dict[str, Any]
    """The inputs that all lanes have in common, and perhaps `seed`."""
    width: int
    """No job has more lanes."""
    likeness: Likeness | None = None
    """That of the driver's graph, if another machine is to build it again."""


class Job(NamedTuple):
    recipe: Recipe
    trials: list[str]
    lanes: dict[str, Any]
    """The other inputs, as NumPy arrays with a row for each trial."""


class Lane(NamedTuple):
    """How one trial ended."""

    trial: str
    status: str
    outputs: dict[str, Any]
    notes: dict[str, Any]

    @classmethod
    def failed(cls, trial: str, error: str) -> "Lane":
        return cls(trial, "failed", {}, {"error": error})

    @classmethod
    def completed(cls, trial: str, outputs: dict[str, Any], capped: Any) -> "Lane":
        return cls(trial, "completed", outputs, unfinished_notes(capped or ()))


Finished = Generator[list[Lane], None, None]


class Runner(Protocol):
    slots: int
    """How many jobs it runs at once."""
    accelerators: int
    """How many a job is spread over. 0 on a CPU."""

    def run(self, jobs: Iterator[Job]) -> Finished:
        """Each job's lanes, once, as they finish. Closing the generator abandons the rest."""
