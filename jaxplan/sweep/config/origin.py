"""Where something was written in a config, for errors and for relative paths."""

from pathlib import Path
from typing import NamedTuple

from jaxplan.core.errors import ConfigError, suggest
from jaxplan.core.secrets import Secrets


class Origin(NamedTuple):
    """Where something was written, and the folder that its paths are relative to."""

    label: str
    folder: Path
    secrets: Secrets = Secrets()
    """What its errors must not show."""

    def error(self, problem: str, fix: str | None = None) -> ConfigError:
        redact = self.secrets.redact
        return ConfigError(f"{self.label}: {redact(problem)}", fix and redact(fix))

    def find(self, written: str) -> Path:
        """The path that was written here, which must exist."""
        path = self.folder / written
        try:
            path = self.folder / Path(written).expanduser()
            if not path.exists() and "\\" in written:
                path = self.folder / written.replace("\\", "/")
            if path.exists():
                return path
            names = sorted(item.name for item in path.parent.iterdir())
            fix = suggest(path.name, names, "files in that folder")
        except (OSError, ValueError, RuntimeError):
            fix = "Paths are relative to the config; in an override, to the working folder."
        raise self.error(f"the file {str(path)!r} does not exist.", fix)
