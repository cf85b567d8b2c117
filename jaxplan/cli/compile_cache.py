"""JAX's persistent compile cache, for a process that has not imported JAX yet."""

import glob
import os
import re
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxplan.core.folders import is_private

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


def use_compile_cache() -> None:
    """In the folder that JAX's setting names, or else in the user's cache folder."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    named = os.environ.get(_FOLDER)
    is_off = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("0", "false")
    if is_off or named == "" or "://" in (named or ""):  # A bucket has its own access rules.
        return
    with suppress(OSError, RuntimeError):  # Without a home folder, there is no cache.
        folder = _made(Path(named) if named else _default_folder())
        if not is_private(folder):
            os.environ.pop(_FOLDER, None)
            print(
                f"Warning: the compile cache {folder} is not used: it holds code that would be "
                "run, and other users can write to it or to a folder above it.\n"
                f"  Set {_FOLDER} to a new folder that only you can write to.",
                file=sys.stderr,
            )
        elif named or os.access(folder, os.W_OK):
            os.environ[_FOLDER] = str(folder)
            _replace_torn_entries(folder)


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxplan", "xla")


def _made(folder: Path) -> Path:
    """Private whatever the umask, which `mkdir` does not make of the parents that it adds."""
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)
    return folder.resolve()


def _replace_torn_entries(folder: Path) -> None:
    """JAX writes an entry in place and never overwrites one, so a kill can tear it for good.

    Its only sign is a warning, after which it compiles, and writes the entry if that has gone.
    """
    show = warnings.showwarning

    def mend(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        found = re.match(_UNREADABLE, str(message))
        if not (found and _delete_torn(folder, found[1])):
            show(message, *args, **kwargs)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = mend


def _delete_torn(folder: Path, module: str) -> bool:
    """Whether any was. Where JAX compresses by zstd, all of the module's entries count as torn."""
    deleted = False
    for entry in folder.glob(f"{glob.escape(module)}-*-cache"):
        with suppress(OSError):
            try:
                zlib.decompress(entry.read_bytes())
            except zlib.error:
                entry.unlink()
                deleted = True
    return deleted
