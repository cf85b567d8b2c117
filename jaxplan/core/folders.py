"""Whether a folder can be trusted with code that will be run."""

import os
import stat
import sys
from pathlib import Path


def is_private(folder: Path) -> bool:
    """Whether only this user and root can change what is in the folder, or put another there."""
    if sys.platform == "win32":  # Its modes do not tell, and a user's folders are private.
        return True
    folder = folder.resolve()
    for path in (folder, *folder.parents):
        status = path.stat()
        # In a sticky folder such as /tmp, others can add names but cannot replace ours.
        is_sticky = path != folder and status.st_mode & stat.S_ISVTX
        if status.st_uid not in (0, os.geteuid()) or (_is_shared(status) and not is_sticky):
            return False
    return True


def _is_shared(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and let that group write."""
    import grp
    import pwd

    try:
        user, entry = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(group)
    except KeyError:
        return False
    return entry.gr_name == user and set(entry.gr_mem) <= {user}
