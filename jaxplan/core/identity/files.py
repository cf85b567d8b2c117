"""Hashes of files and folders. Python source counts without its comments and docstrings."""

import ast
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from jaxplan.core.identity.hashes import content_hash
from jaxplan.core.lru import LRU

ABSENT = "absent"
_SETTLED_NS = 2_000_000_000
"""A file that is younger may be edited again within one tick of the file system's clock."""
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef

Stamp = tuple[int, int, int, int]
"""A file's inode, size, mtime and ctime. Stores hold its `repr`, so it is a plain tuple."""
_digests: LRU[tuple[str, bool, Stamp], str] = LRU(4096)


def stamp(path: str | Path) -> Stamp | None:
    """What a write to a file changes. None if there is no regular file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def settled_stamp(path: str | Path) -> Stamp | None:
    """A stamp that any later write is sure to change."""
    now = stamp(path)
    return now if now and time.time_ns() - max(now[2:]) > _SETTLED_NS else None


def file_digest(path: str | Path, as_source: bool = True) -> str:
    """A hash of the file's content, or `ABSENT` if no regular file can be read there."""
    as_source = as_source and os.fspath(path).endswith(".py")
    if settled := settled_stamp(path):
        key = os.fspath(path), as_source, settled
        return _digests.get_or_make(key, lambda: _read(path, as_source))
    return _read(path, as_source) if stamp(path) else ABSENT


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file under `folder`, sorted. Links are followed, unless they lead back `above`."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from files_under(path, above | {real})
        elif path.is_file():
            yield path


def _read(path: str | Path, as_source: bool) -> str:
    try:
        with open(path, "rb") as stream:
            if as_source:
                return content_hash(_without_notes(stream.read())).hexdigest()
            return hashlib.file_digest(stream, content_hash).hexdigest()
    except OSError:
        return ABSENT


def _without_notes(source: bytes) -> bytes:
    try:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, False) is not None:
                del node.body[0]
        return ast.dump(tree).encode(errors="surrogatepass")
    except (SyntaxError, ValueError, RecursionError):
        return source
