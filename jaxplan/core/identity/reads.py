"""What code took from outside the process: files, folders' listings and environment variables.

Python tells an audit hook of each file that it opens (PEP 578). It is silent about environment
variables, and about what C libraries and other processes open. So those count by being named in
the code, or in its arguments.
"""

import functools
import importlib.util
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax

from jaxplan.core.identity.files import ABSENT, Stamp, file_digest, settled_stamp, stamp
from jaxplan.core.identity.hashes import hash_text, short_name
from jaxplan.core.identity.libraries import is_library_file, release

States = dict[str, str]
"""The digest of each thing, under `file:PATH`, `folder:PATH`, `variable:NAME` or `library:NAME`."""

_SCHEDULERS = re.compile(
    r"(SLURMD?|SBATCH|SRUN|PBS|LSB|LSF|SGE|OMPI|PMIX?|RAY|KUBERNETES|TORCHELASTIC|_CONDOR)_.*"
    r"|.*_VISIBLE_(DEVICES|CHIPS|CORES)|.*_NUM_THREADS|(LOCAL_)?(RANK|WORLD_SIZE)"
    r"|MASTER_(ADDR|PORT)|JOB_ID|JOB_COMPLETION_INDEX|NSLOTS|HOSTNAME|TMPDIR|_"
).fullmatch
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/usr/share/zoneinfo/", f"{Path(__file__).parents[2]}/")
_WRITES = os.O_WRONLY | os.O_RDWR
_STARTS = ("_thread.start_new_thread", "_thread.start_joinable_thread")
_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset({"open", "os.rename", "os.remove", "os.putenv", *_LISTINGS, *_STARTS})
_PATHS = ("file", "folder")
_MAX_NAME = 1024
_WRITTEN = "written "
_current: ContextVar["Reads | None"] = ContextVar("reads")
_of_threads: "weakref.WeakKeyDictionary[threading.Thread, Reads]" = weakref.WeakKeyDictionary()
"""A new thread has a context of its own, so is told of by its start."""
_everywhere: list["Reads"] = []


class Reads:
    """Collects what is read, as it was when first read. Threads may share it."""

    def __init__(self, ignored: Iterable[Path] = ()) -> None:
        self._ignored = (*_SYSTEM, *(f"{os.path.abspath(folder)}/" for folder in ignored))
        self._states: States = {}
        self._named: dict[str, Stamp | None] = {}
        self._written: set[str] = set()

    def part(self) -> "Reads":
        """A collector that starts empty, but shares with this what has been written."""
        made = Reads()
        made._ignored, made._written = self._ignored, self._written
        return made

    def add(self, states: Mapping[str, str]) -> None:
        """Count what was read earlier, by work whose result is being used again."""
        for key, state in states.items():
            if key.startswith(_WRITTEN):
                self._written.add(key.removeprefix(_WRITTEN))
            else:
                self._states.setdefault(key, state)

    def writes(self) -> States:
        """Marks for `add`, of what has been written and could be taken for read in a later call."""
        known = {*self._states.copy(), *(f"file:{path}" for path in self._named.copy())}
        return {_WRITTEN + key: "" for key in known & self._written}

    def name_files(self, names: Iterable[str]) -> None:
        """Those of `names` that are files count as read, unless they change before `found`."""
        for path in (os.path.abspath(name) for name in names if 0 < len(name) < _MAX_NAME):
            if path not in self._named:
                self._named[path] = stamp(path)

    def name_variables(self, names: Iterable[str]) -> None:
        """A name that starts or ends with `_` is part of a computed one, and stands for all."""
        for name in names:
            if name.isidentifier() and name.strip("_") and not _SCHEDULERS(name):
                self.read(f"variable:{name}")

    def read(self, key: str) -> None:
        kind, _, name = key.partition(":")
        if key in self._states or key in self._written:
            return
        if kind in _PATHS and self._is_ignored(name):
            return
        if kind == "file" and name in self._named and self._named[name] != stamp(name):
            self.wrote(name)
        else:
            self.add({key: _state(key)})

    def wrote(self, path: str) -> None:
        if not self._is_ignored(path):
            self._written |= {f"file:{path}", f"folder:{os.path.dirname(path)}"}

    def set_variable(self, name: str) -> None:
        self._written.add(f"variable:{name}")

    def found(self) -> States:
        """All that was read and not written. A file that has gone since was a temporary one."""
        for path, before in list(self._named.items()):
            if before is not None and before == stamp(path):
                self.read(f"file:{path}")
            elif f"file:{path}" not in self._states and before != stamp(path):
                self.wrote(path)
        states = [item for item in self._states.copy().items() if item[0] not in self._written]
        return {key: state for key, state in states if not _has_gone(key, state)}

    def _is_ignored(self, path: str) -> bool:
        cache = jax.config.jax_compilation_cache_dir
        ignored = (*self._ignored, f"{os.path.abspath(cache)}/") if cache else self._ignored
        return f"{path}/".startswith(ignored) or is_library_file(path)


@contextmanager
def watching(reads: Reads | None, passes_on: bool = False) -> Iterator[None]:
    """Tell `reads` what this context, and those copied from it, open.

    With `passes_on`, whichever was watching before hears at the end what was read.
    """
    _install_audit_hook()
    token = _current.set(reads)
    try:
        yield
    finally:
        _current.reset(token)
        for thread in [thread for thread, own in list(_of_threads.items()) if own is reads]:
            _of_threads.pop(thread, None)
        if reads and passes_on:
            note_reads(reads.found())


@contextmanager
def watching_all_threads(reads: Reads) -> Iterator[None]:
    """Tell `reads` what the threads that nothing else watches open, XLA's among them."""
    _install_audit_hook()
    _everywhere.append(reads)
    try:
        yield
    finally:
        _everywhere.remove(reads)


def note_reads(states: States) -> None:
    if states and (reads := _current.get(None)):
        reads.add(states)


def changed(states: Mapping[str, str]) -> list[str]:
    """The keys of the files, folders, variables and libraries that are no longer as in `states`."""
    return [key for key, state in states.items() if not _is_unchanged(key, state)]


def _has_gone(key: str, state: str) -> bool:
    kind, _, name = key.partition(":")
    return kind in _PATHS and not state.startswith(ABSENT) and not os.path.exists(name)


def _is_unchanged(key: str, state: str) -> bool:
    if key.startswith(_WRITTEN):
        return True
    digest, _, extra = state.partition(" ")
    kind, _, name = key.partition(":")
    if kind == "file" and (now := stamp(name)) and extra == repr(now):
        return True
    return _state(key, extra).partition(" ")[0] == digest


def _state(key: str, salt: str = "") -> str:
    """A digest, and then a file's stamp, or the salt that hides a variable's value."""
    kind, _, name = key.partition(":")
    with watching(None):
        if kind == "library":
            return hash_text(ascii(release(name)))
        if kind == "file":
            version = settled_stamp(name)
            return f"{file_digest(name)} {version}"
        if kind == "folder":
            with suppress(OSError):
                return hash_text(ascii(sorted(set(os.listdir(name)) - {"__pycache__"})))
            return ABSENT
    salt = salt or os.urandom(8).hex()
    return f"{short_name(salt, _variables(name))} {salt}"


def _variables(name: str) -> Any:
    if name[0] != "_" and name[-1] != "_":
        return os.environ.get(name)
    found = (other for other in os.environ if name in other and not _SCHEDULERS(other))
    return [(other, os.environ[other]) for other in sorted(found)]


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)
    if sys.version_info < (3, 12):  # It documents the event for a thread's start, but raises none.
        start = vars(threading)["_start_new_thread"]

        def announced(function: Any, *args: Any) -> int:
            _on_audit_event(_STARTS[0], (function,))
            return start(function, *args)

        vars(threading)["_start_new_thread"] = announced


def _watcher() -> Reads | None:
    try:
        return _current.get()
    except LookupError:
        own = _of_threads.get(threading.current_thread()) if _of_threads else None
        return own or next(iter(_everywhere), None)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (reads := _watcher()) is None:
        return
    if event in _STARTS:
        thread = getattr(args[0], "__self__", None)
        if isinstance(thread, threading.Thread) and reads not in _everywhere:
            _of_threads[thread] = reads
        return
    if event == "os.putenv":
        reads.set_variable(os.fsdecode(args[0]))
        return
    name = args[1] if event == "os.rename" else args[0]
    if isinstance(name, int):
        return
    caller = sys._getframe().f_back
    is_import = caller is not None and caller.f_code.co_filename.startswith("<frozen importlib")
    with suppress(OSError, ValueError, TypeError):  # An error here would fail the user's call.
        path = os.path.abspath(os.fsdecode(name or "."))
        if event in _LISTINGS:
            if not is_import:
                reads.read(f"folder:{path}")
        elif event != "open" or args[2] & _WRITES:
            reads.wrote(path)
        elif is_import and path.endswith(".pyc"):
            reads.read(f"file:{importlib.util.source_from_cache(path)}")
        else:
            reads.read(f"file:{path}")
