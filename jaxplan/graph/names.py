"""The names that functions and classes are imported by, as `module:attribute`."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from jaxplan.core.identity.libraries import loaded, release


def import_name(obj: Any, unwrap: Callable[[Any], Any] = lambda held: held) -> str | None:
    """A name that gives `obj`, or what `unwrap` finds it in. A public module's is preferred."""
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None)
    home = getattr(obj, "__module__", None) or type(obj).__module__
    if not (isinstance(name, str) and isinstance(home, str)):
        return None
    if name == "<lambda>" and release(home):  # Such as the default activation of Equinox's MLP.
        name = next((k for k, value in vars(sys.modules[home]).items() if value is obj), name)

    def holds(module: str) -> bool:
        held = loaded(f"{module}:{name}")
        held = held.__func__ if isinstance(held, staticmethod) else held
        return held is obj or unwrap(held) is obj

    if not _is_private(home) and holds(home):
        return f"{home}:{name}"
    package = home.partition(".")[0].lstrip("_")
    public = (m for m in list(sys.modules) if m.partition(".")[0] == package and not _is_private(m))
    module = next(filter(holds, [*sorted(public, key=lambda m: (len(m), m)), home]), None)
    return None if module is None else f"{module}:{name}"


def _is_private(module: str) -> bool:
    return "._" in f".{module}"


class ByName:
    """Unpickles as the object that has this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)
