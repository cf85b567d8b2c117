"""The seam between a sweep's driver and whatever runs its lanes. All that crosses it pickles."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxplan.core.settings import JaxSettings
from jaxplan.core.values import PyTree
from jaxplan.store.checkpoints import Keeper
from jaxplan.sweep.config.schema import Settings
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
    likeness: Likeness | None = None
    """That of the driver's graph, if another machine is to build it again."""
    keeps_records: bool = False
    """Whether somebody listens for loops' records, so that even short loops have to store them."""


def jax_settings(settings: Settings) -> JaxSettings:
    """What a config's trials run under: its precision, and the calling thread's other settings."""
    return JaxSettings.portable()._replace(x64=settings.precision == "float64")


class Pause(NamedTuple):
    """Trials stop, with the status "pruned", once this loop has saved this many passes."""

    loop: str
    passes: int


class Job(NamedTuple):
    spec: BatchSpec
    name: str
    """Random, and kept when the job is resumed. Its own checkpoints are stored under it."""
    trials: list[str]
    lanes: dict[str, PyTree]
    """The inputs that are not shared, as NumPy arrays with a row for each trial."""
    width: int
    """The lanes to compile for. Those after the trials are padding."""
    stored: frozenset[str] = frozenset()
    """Trials that have ended. They stay in a resumed job, since rounding follows the layout."""
    pause: Pause | None = None


class Ended(NamedTuple):
    """Trials that have ended in the same way."""

    trials: list[str]
    status: str
    outputs: dict[str, PyTree]
    notes: dict[str, Any]
    is_stacked: bool = False
    """Whether `outputs` has a row for each trial. Only those that completed with no notes do."""

    @classmethod
    def failed(cls, trials: list[str], error: str) -> "Ended":
        return cls(trials, "failed", {}, {"error": error})


class DriverLink(Keeper, Protocol):
    """The driver, as a running job sees it."""

    def deliver(self, ended: list[Ended]) -> None:
        """Store trials that have ended. Delivering one twice is harmless."""

    def started(self, batch: str, trials: list[str]) -> None:
        """These trials are now running, as the lanes of the batch with this id."""

    def compiling(self, is_compiling: bool) -> None:
        """A job has begun to compile, or has finished."""


class Runner(Protocol):
    slots: int
    """How many jobs it runs at once."""
    accelerators: int
    """How many a job is spread over. 0 on a CPU."""

    def run(self, jobs: Iterator[Job], link: DriverLink) -> Generator[None, None, None]:
        """Run the jobs, and yield at least once a second.

        Closing the generator cancels them, and leaves them a moment to save their state.
        """
