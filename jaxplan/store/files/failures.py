"""Failures of the disk and of SQLite, as errors that say what to do."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxplan.core.errors import StoreError


def damaged(folder: Path, cause: str) -> StoreError:
    return StoreError(
        f"the store {folder} is damaged: {cause}.",
        "Restore it from a copy, or run again into another folder.",
    )


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # SQLite quotes a damaged schema in its message.
        raise damaged(folder, "its tables cannot be read") from error
    except (OSError, sqlite3.Error) as error:
        code = getattr(error, "sqlite_errorname", "")
        if code == "SQLITE_FULL" or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError(
                f"cannot write to the store {folder}: the disk is full.",
                "Free some space and run again. What was stored before is kept.",
            ) from error
        if code == "SQLITE_READONLY_ROLLBACK":
            raise StoreError(
                f"the store {folder} is in the middle of a commit.",
                "Read it again in a moment. If its writer was killed, run the same command again.",
            ) from error
        if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise damaged(folder, str(error)) from error
        raise StoreError(
            f"cannot use the store {folder}: {error}.",
            "Check that it is a folder that you may write to, on a disk with free space.",
        ) from error
