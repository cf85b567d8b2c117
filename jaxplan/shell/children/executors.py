"""The child executors that come with jaxplan."""

from jaxplan.core.errors import GraphError
from jaxplan.core.threads.waiting import gather
from jaxplan.shell.children.batch import ChildBatch, ChildCompletion


class InlineExecutor:
    """The default `ChildExecutor`. It runs the children one by one, on the calling thread."""

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        """Run all the children of `batch`, and give their completions."""
        return [task() for task in batch]


class ThreadExecutor:
    """A `ChildExecutor` that runs up to `max_workers` children of a batch at once, on threads."""

    def __init__(self, max_workers: int = 32) -> None:
        if not isinstance(max_workers, int) or max_workers < 1:
            raise GraphError(
                f"a ThreadExecutor has max_workers={max_workers!r}.", "Pass 1 or more."
            )
        self.max_workers = max_workers

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        """Run all the children of `batch`, and give their completions."""
        return gather(batch._inner.scope, list(batch), self.max_workers)


class BatchedExecutor:
    """A `ChildExecutor` that runs like children as the lanes of one compiled call.

    Children are alike if they are of one pure graph, and their inputs have the same types. The
    others run one after another.
    """

    def execute(self, batch: ChildBatch) -> list[ChildCompletion]:
        """Run all the children of `batch`, and give their completions."""
        completions = batch._run_lanes()
        taken = {completion.ordinal for completion in completions}
        return completions + [task() for task in batch if task.ordinal not in taken]
