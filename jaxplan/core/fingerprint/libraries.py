"""Telling installed libraries, which count by version, from users' code, which is read."""

import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path
from typing import Any

_PYTHON = "python {}.{}".format(*sys.version_info)
_stdlib = functools.cache(lambda: sysconfig.get_path("stdlib"))
_distributions = functools.cache(importlib.metadata.packages_distributions)


def release(module: object) -> str | None:
    """The name and version of the library that holds the module of this name, if one does."""
    if not isinstance(module, str):
        return None
    top = module.partition(".")[0]
    if top == "jaxplan":  # Even if editable: its caches are no part of what a kernel does.
        return f"jaxplan {sys.modules[top].__version__}"
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None or top == "__main__":
        return None
    return _release(top, spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


def is_users_source(file: str) -> bool:
    return file.endswith(".py") and not _is_installed(file) and not _is_standard(file)


def _is_installed(origin: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(origin).parts)


def _is_standard(origin: str) -> bool:
    return origin in ("built-in", "frozen") or Path(origin).is_relative_to(_stdlib())


@functools.cache
def _release(top: str, origin: str) -> str | None:
    if not _is_installed(origin):
        return _PYTHON if _is_standard(origin) else None
    try:
        return f"{top} {importlib.metadata.version(top)}"
    except importlib.metadata.PackageNotFoundError:
        names = sorted(_distributions().get(top, ()))
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names) or None


def public_name(obj: Any) -> str | None:
    """The name and version under which a library offers this very object, if one does."""
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None)
    if not isinstance(name, str) or not isinstance(module, str):
        return None
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is obj and (library := release(module)):
        return f"{module}.{name} of {library}"
    return None


def holder(obj: Any, name: str) -> str | None:
    """A library with a module that holds `obj` as `name`, for objects that do not name theirs."""
    for module in sorted(sys.modules):
        holds = getattr(sys.modules.get(module), "__dict__", {}).get(name) is obj
        if holds and (library := release(module)):
            return library
    return None


@functools.cache
def sentinel_name(sentinel: object) -> str | None:
    """The name of a bare `object()` that a library keeps as a global."""
    names = [
        f"{name} of {library}"
        for module, loaded in list(sys.modules.items())
        for name, value in list(getattr(loaded, "__dict__", {}).items())
        if value is sentinel and (library := release(module))
    ]
    return min(names, default=None)
