"""Numbers as people and spreadsheets write them in tables."""

import re

_TO_ASCII = str.maketrans(
    "０１２３４５６７８９．－＋−–\u00a0\u202f\u2009'’", "0123456789.-+--     "
)


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} ][0-9]{{3}})+)"
    # `1.` and `.5` are numbers, but `1,` and `,5` are more likely rows with an empty cell.
    plain = rf"{whole}(?:\.[0-9]*)?|\.[0-9]+" if mark == "." else rf"{whole}(?:,[0-9]+)?"
    digits = rf"(?:{plain})(?:[ed][-+]?[0-9]+)?"
    return re.compile(rf"[-+]?(?:{digits}|inf(?:inity)?)", re.IGNORECASE)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("dD", "ee", ", "),
    ",": str.maketrans("dD,", "ee.", ". "),
}


def number(cell: str, mark: str) -> float | None:
    """The cell's value, if it is a number with this decimal mark. Digits may be in thousands."""
    text = (cell if cell.isascii() and "'" not in cell else cell.translate(_TO_ASCII)).strip()
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def is_number(cell: str) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None
