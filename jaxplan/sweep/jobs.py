"""The seam between a sweep's driver and whatever runs its lanes. All that crosses it pickles."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from jaxplan.control.setting import backend, current_backend
from jaxplan.sweep.experiment import Source
from jaxplan.sweep.schema import Settings


class Mode(NamedTuple):
    """The settings that a sweep's trials run under. Each thread has its own, so must enter them."""

    precision: str
    backend: str

    @classmethod
    def of(cls, settings: Settings) -> "Mode":
        """The config's precision, with the backend of the calling thread."""
        return cls(str(settings.precision), current_backend())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with jax.enable_x64(self.precision == "float64"), backend(self.backend):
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
        return cls(trial, "completed", outputs, {"capped": list(capped)} if capped else {})


Finished = Generator[list[Lane], None, None]


class Runner(Protocol):
    slots: int
    """How many jobs it runs at once."""
    accelerators: int
    """How many a job is spread over. 0 on a CPU."""

    def run(self, jobs: Iterator[Job]) -> Finished:
        """Each job's lanes, once, as they finish. Closing the generator abandons the rest."""
