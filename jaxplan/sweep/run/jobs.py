"""The seam between a sweep's driver and whatever runs its lanes. All that crosses it pickles."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxplan.core.settings import JaxSettings
from jaxplan.sweep.config.schema import Settings
from jaxplan.sweep.results.ranking import unfinished_notes
from jaxplan.sweep.trials.experiment import Source
from jaxplan.sweep.trials.identity import Likeness


@dataclass(frozen=True, eq=False)
class BatchSpec:
    """What is needed to compile one group of trials, anywhere."""

    key: str
    """Equal for recipes that one executable serves."""
    source: Source
    arguments: dict[str, Any]
    """For the experiment's function."""
    mode: JaxSettings
    shared: dict[str, Any]
    """The inputs that all lanes have in common, and perhaps `seed`."""
    width: int
    """No job has more lanes."""
    likeness: Likeness | None = None
    """That of the driver's graph, if another machine is to build it again."""


class Job(NamedTuple):
    spec: BatchSpec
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


def jax_settings(settings: Settings) -> JaxSettings:
    """What a config's trials run under: its precision, and the calling thread's other settings."""
    return JaxSettings.portable()._replace(x64=settings.precision == "float64")
