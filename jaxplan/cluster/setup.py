"""The libraries that a worker has to have in common with its caller."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxplan.core.errors import ExecutionError
from jaxplan.core.identity.libraries import release

_ALWAYS = "sys", "jaxplan", "jax", "jaxlib", "numpy"


class Setup(NamedTuple):
    releases: dict[str, str]
    """Each library's name and version, by its top module. That of `sys` is Python's."""

    @classmethod
    def here(cls, modules: Iterable[str] = ()) -> "Setup":
        """This process's Python, JAX, NumPy and jaxplan, and the libraries that hold `modules`."""
        tops = sorted({*_ALWAYS, *(module.partition(".")[0] for module in modules)})
        return cls({top: found for top in tops if (found := release(top))})

    def check(self) -> None:
        """Raise unless this process has the same."""
        differences = {
            f"{own or f'no {top}'} where its caller has {wanted}": None
            for top, wanted in self.releases.items()
            if (own := release(top)) != wanted
        }
        if differences:
            raise ExecutionError(
                f"the worker has {'; '.join(differences)}.",
                "Install the same versions on every machine, or results would depend on which ran.",
            )
