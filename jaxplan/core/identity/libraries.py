"""Telling installed libraries, which count by version, from users' code, which is read.

A version tells nothing of a package that did not come from an index, so its files count too.
"""

import functools
import importlib.metadata
import importlib.util
import re
import sys
import sysconfig
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxplan.core.identity.files import file_digest, files_under
from jaxplan.core.identity.hashes import hash_text

_PYTHON = "python {}.{}".format(*sys.version_info)
_stdlib = functools.cache(lambda: sysconfig.get_path("stdlib"))
_distributions = functools.cache(importlib.metadata.packages_distributions)
_MOST_PARSED_BYTES = 1 << 20
"""Parsing takes about a second for this much source. In a larger package, comments count."""
_as_loaded: weakref.WeakKeyDictionary[ModuleType, str] = weakref.WeakKeyDictionary()


def release(module: object) -> str | None:
    """The name and version of the library that holds the module of this name, if one does."""
    if not isinstance(module, str):
        return None
    top = module.partition(".")[0]
    if top == "jaxplan":  # Even if editable: its caches are no part of what a kernel does.
        return f"jaxplan {sys.modules[top].__version__}"
    if (origin := _origin(top)) is None:
        return None
    version = _release(top, origin)
    if version is None or not _is_local(top, origin):
        return version
    if (package := sys.modules.get(top)) is None:
        return f"{version} {_source_digest(top)}"
    if package not in _as_loaded:
        _as_loaded[package] = _source_digest(top)
    return f"{version} {_as_loaded[package]}"


def is_from_index(module: object) -> bool:
    """Whether the module of this name is in a library that its version stands for."""
    top = str(module).partition(".")[0]
    return bool(release(module)) and (top == "jaxplan" or not _is_local(top, _origin(top)))


def reinstalled() -> list[str]:
    """The local packages whose files are not those that were loaded."""
    known = [(module.__name__, digest) for module, digest in list(_as_loaded.items())]
    return [top for top, digest in known if top in sys.modules and _source_digest(top) != digest]


def is_users_source(file: str) -> bool:
    return file.endswith(".py") and not is_library_file(file)


def is_library_file(file: str) -> bool:
    return _is_installed(file) or _is_standard(file)


def _origin(top: str) -> str | None:
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None or top == "__main__":
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")


def _owners(top: str) -> list[importlib.metadata.Distribution]:
    found = list(importlib.metadata.distributions(name=top))[:1]
    return found or list(map(importlib.metadata.distribution, _distributions().get(top, ())))


@functools.cache
def _is_local(top: str, origin: str) -> bool:
    """Whether a package was installed from a folder, a file or a repository."""
    return _is_installed(origin) and any(map(_has_direct_url, _owners(top)))


def _has_direct_url(owner: importlib.metadata.Distribution) -> bool:
    """Installers leave this file when they use no index (PEP 610). Conda's builds leave it too."""
    is_conda = (owner.read_text("INSTALLER") or "").strip() == "conda"
    return owner.read_text("direct_url.json") is not None and not is_conda


def _source_digest(top: str) -> str:
    """Of a local package's files, and those of the local packages that it needs."""
    files: dict[str, Path] = {}
    owners, seen = _owners(top), set()
    while owners:
        owner = owners.pop()
        if owner.name in seen or not _has_direct_url(owner):
            continue
        seen.add(owner.name)
        root = Path(str(owner.locate_file("")))
        for name in {top, f"{top}.py", *(file.parts[0] for file in owner.files or ())}:
            if name != ".." and not name.endswith(".dist-info"):
                for file in files_under(root / name) if (root / name).is_dir() else [root / name]:
                    files[file.relative_to(root).as_posix()] = file
        for requirement in owner.requires or ():
            owners += importlib.metadata.distributions(name=re.split(r"[^\w.-]", requirement)[0])
    files = {name: f for name, f in files.items() if "__pycache__" not in name and f.is_file()}
    size = sum(file.stat().st_size for file in files.values() if file.suffix == ".py")
    digests = [(n, file_digest(f, size <= _MOST_PARSED_BYTES)) for n, f in sorted(files.items())]
    return hash_text(ascii(digests), size=8)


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


def loaded(origin: str) -> Any:
    """The object named `module:attribute`, or None. It imports nothing, and runs no code."""
    module, _, name = origin.partition(":")
    obj: Any = sys.modules.get(module)
    for part in name.split("."):
        obj = getattr(obj, "__dict__", {}).get(part)
    return obj


def public_name(obj: Any) -> str | None:
    """The name and version under which a library offers this very object, if one does."""
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None)
    if not isinstance(name, str) or not isinstance(module, str):
        return None
    if loaded(f"{module}:{name}") is obj and (library := release(module)):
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
        for module, namespace in list(sys.modules.items())
        for name, value in list(getattr(namespace, "__dict__", {}).items())
        if value is sentinel and (library := release(module))
    ]
    return min(names, default=None)
