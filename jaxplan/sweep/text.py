"""Reading people's text files, and naming places in them."""

import codecs
from pathlib import Path
from typing import NamedTuple

from jaxplan.core.errors import ConfigError, suggest


class Place(NamedTuple):
    """Where something was written, and the folder that its paths are relative to."""

    label: str
    folder: Path

    def error(self, problem: str, fix: str | None = None) -> ConfigError:
        return ConfigError(f"{self.label}: {problem}", fix)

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


def read_text(path: Path) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32, Windows-1252 or Latin-1."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.", "Give a text file.") from error
    for encoding in _encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return (
                text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
            )
    raise ConfigError(f"{path} is not a text file.", "Save it as text: a spreadsheet, as CSV.")


def _encodings(data: bytes) -> tuple[str, ...]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ("utf-32",)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > len(data[:4096]) // 4:
        return ("utf-16-be" if even > odd else "utf-16-le",)
    return "utf-8", "cp1252", "latin-1"
