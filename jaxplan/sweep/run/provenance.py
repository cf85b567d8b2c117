"""What a run was made with."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

from jaxplan.core.threads.cores import BUDGET

_LIBRARIES = ("jaxplan", "jax", "jaxlib", "numpy", "equinox", "optax", "optuna", "ray")


def provenance(precision: str, folder: Path) -> dict[str, Any]:
    """`folder` holds the experiment. Of the libraries, those that are loaded are listed."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    return {
        "versions": {"python": platform.python_version()}
        | {name: str(sys.modules[name].__version__) for name in loaded},
        "backend": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "cores": BUDGET.cores,
        "system": f"{platform.system()} {platform.machine()}",
        "precision": precision,
        "git": _git(folder),
    }


def _git(folder: Path) -> dict[str, Any] | None:
    """The commit, and whether a tracked file differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid")), "")
    dirty = not all(line.startswith("#") for line in lines)
    return {"commit": commit, "dirty": dirty} if commit.isalnum() else None
