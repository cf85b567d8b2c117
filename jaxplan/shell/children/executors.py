"""The child executors that come with jaxplan."""

from jaxplan.core.errors import GraphError
from jaxplan.core.threads.waiting import gather
from jaxplan.shell.children.batch import ChildBatch, ChildCompletion


class InlineExecutor:
    """Runs the children one after another, on the calling thread."""

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        return [task() for task in batch]


class ThreadExecutor:
    """Runs up to `max_workers` children of each batch at once."""

    def __init__(self, max_workers: int = 32) -> None:
        if not isinstance(max_workers, int) or max_workers < 1:
            raise GraphError(
                f"a ThreadExecutor has max_workers={max_workers!r}.", "Pass 1 or more."
            )
        self.max_workers = max_workers

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        return gather(batch._inner.scope, list(batch), self.max_workers)


class BatchedExecutor:
    """Runs pure children of one graph, whose inputs have the same types, as lanes of one call.

    The others run one after another.
    """

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        completions = batch._run_lanes()
        taken = {completion.ordinal for completion in completions}
        return completions + [task() for task in batch if task.ordinal not in taken]
