"""The words in a picture."""

from collections.abc import Sequence

MAX_NAME = 48
LINE_LENGTH = 30
MAX_LINES = 4


def printable(text: str) -> str:
    """`text` with newlines, control characters and the like spelled as Python escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def name(text: str) -> str:
    """An id as one line. A long one keeps both ends, as the end is what tells ids apart."""
    shown, half = printable(text), MAX_NAME // 2
    return shown if len(shown) <= MAX_NAME else f"{shown[: half - 1]}…{shown[-half:]}"


def listed(ids: Sequence[str], separator: str) -> tuple[str, ...]:
    """`ids` on a few lines. Of too many, the first ones and the last are shown."""
    lines: list[str] = []
    for count, id in enumerate(ids):
        text = name(id) + (separator if count + 1 < len(ids) else "")
        if lines and len(lines[-1]) + len(text) < LINE_LENGTH:
            lines[-1] += f" {text}"
        elif len(lines) < MAX_LINES or count + 1 == len(ids):
            lines.append(text)
        else:
            return (*lines, f"… {len(ids) - count - 1:,} more{separator} {name(ids[-1])}")
    return tuple(lines)
