"""Running a config, or foreseeing what running it would do."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from jaxplan.store.sweeps import SweepFolder
from jaxplan.sweep.config.read import Config, read_config
from jaxplan.sweep.results.load import Results
from jaxplan.sweep.run.driver import Driver, Folder, RunOptions
from jaxplan.sweep.run.recorder import OnRecord, SweepListener
from jaxplan.sweep.run.search import search
from jaxplan.sweep.trials.groups import Group
from jaxplan.sweep.trials.table import Trials


class Forecast(NamedTuple):
    trials: int
    stored: int
    compiles: int


def run_config(
    path: Folder,
    overrides: Iterable[str] = (),
    out: Folder | None = None,
    ray: str | None = None,
    *,
    rerun: bool = False,
    shard: str | tuple[int, int] | None = None,
    on_record: OnRecord | None = None,
    tensorboard: bool = False,
) -> Results:
    """Run a config's trials that the store `out` lacks, and give the results of them all.

    Args:
        path: the config, a YAML file.
        overrides: as on the command line, such as `["rate=0.1,0.2", "sweep.seeds=3"]`.
        out: the store's folder. The default is `runs/` and the config's name.
        ray: the address of a running Ray cluster, to spread the batches over.
        rerun: run every trial afresh, effects and cached kernels too, in place of what is stored.
        shard: `"I/N"` or `(I, N)`, to run only share I of N, counted from 0. Any number of shards
            may write one folder at once.
        on_record: called as `on_record(trial_id, params, loop, records)` for each new segment of
            a loop, once it is stored, from any thread but one call at a time. `records` has
            columns by name, and their `pass`. If it raises, the sweep stops and raises that.
        tensorboard: also write those records to `out/tensorboard`. It needs `jaxplan[tensorboard]`.

    Raises:
        ConfigError: before any work, if the config is wrong. A trial that fails does not raise.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("square.py").write_text(
        ...     "import jaxplan as jp\\n"
        ...     "def build():\\n"
        ...     "    g = jp.Graph()\\n"
        ...     "    g.output(y=g.input('x') ** 2)\\n"
        ...     "    return g\\n"
        ... )
        >>> _ = Path("square.yaml").write_text("experiment: square.py:build")
        >>> jp.run_config("square.yaml", ["x=2.0,3.0"], out="squares").table()["y"].tolist()
        [4.0, 9.0]
    """
    options = RunOptions(ray, rerun, shard, on_record, tensorboard)
    return run_sweep(read_config(path, overrides), out, SweepListener(), options)


def run_sweep(
    config: Config, out: Folder | None, listener: SweepListener, options: RunOptions | None = None
) -> Results:
    with ExitStack() as resources:
        driver = Driver(config, out, listener, options or RunOptions(), resources)
        if config.settings.sweep.search:
            search(config, driver.space, driver.run_and_score)
            driver.grouper.check_built()
        else:
            driver.run(driver.space.all_trials())
        folder = driver.folder
        assert folder is not None
        del driver  # A million trials' columns make room for their results.
        return Results(folder)


def forecast(config: Config, out: Folder | None, options: RunOptions) -> Forecast:
    """What `run_sweep` would have to do. It makes the same checks, and writes nothing."""
    with ExitStack() as resources:
        driver = Driver(config, out, SweepListener(), options, resources)
        if SweepFolder.exists(driver.path):
            driver.folder = resources.enter_context(SweepFolder(driver.path))
        stored, graphs = [], set[Group]()

        def look(trials: Trials) -> list[str]:
            groups, ids = driver.identify(trials)
            driver.check_outputs(groups)
            rows = driver.share(len(trials))
            work, _ = driver.missing(groups, ids, rows)
            waiting = {id for item in work for id in item.ids}
            stored.append(sum(ids[row] not in waiting for row in rows.tolist()))
            graphs.update(item.group for item in work if item.group.built.compiled)
            return [] if work else ids

        if config.settings.sweep.search:  # Only the rounds that are stored can be foreseen.
            search(
                config, driver.space, lambda asked: driver.scores(look(driver.space.table(asked)))
            )
        else:
            look(driver.space.all_trials())
        return Forecast(len(driver.share(driver.space.count)), sum(stored), len(graphs))
