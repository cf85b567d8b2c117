"""What a cell holds: numbers, gaps and units, as people, programs and instruments write them."""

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

_MISSING = re.compile(
    r"""| [-–—?.] | -{2,} | NA | na | <NA> | NaT
    | (?i: [-+]?nan(\(\w*\))? | n/a | n\.a\. | null | none )
    | \#(N/?[A-Z] | \w/\w | [¡¿]?[^\W\d][\w/.]*[!?])  # A spreadsheet's errors, in any language.
    | -?1\.\#(IND|QNAN)0*  # NaN, from programs built with older Microsoft compilers.
    """,
    re.VERBOSE,
)
_FAILED_READING = re.compile(
    r"""\W*( err(or)?\d* | (over|under)\ ?(flow|load|range)? | ovl?d? | ovf?l | o\.?l
    | fail(ed|ure)? | fault | invalid | missing | undefined | time\ ?out | offline | bad
    | saturated | no\ ?data | n\.?d | bdl | bl?o?q | l?lo[dq] | true | false )\W*
    | \*+ | \#{3,} | \?+ | -?∞
    """,
    re.VERBOSE | re.IGNORECASE,
)
_STARTS_AS_NUMBER = re.compile(
    r"""([<>~$(*="' +-] | [^\0-\x7f]{0,2}[^\w\0-\x7f]){0,4}[.,]?\d""", re.VERBOSE
)
"""Signs may come first, including any symbol beyond ASCII: `≤`, `€`, or a garbled minus."""
_NAME_WITH_DIGITS = re.compile(
    r"\(?(\d+[ _-]?[^\W\d_]{2} | \d+[A-Zθ]\b | 1/[^\W\d] | 10[\^⁻⁰¹²³⁴-⁹])", re.VERBOSE
)
"""Such as `2theta`, `400 nm`, `13C`, `1/s` and `10^3 cells`."""
_TIMESTAMP = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{2,4}(\b|T)|\d{1,2}:\d\d")
_UNIT = re.compile(
    r"""\(.*\) | \[.*\] | <(dbl|int|chr|fct)> | .*[%‰°º℃^²³Ωµμ].* | \S+/\S+ | \w+-[123]
    | [fpnumcdhkMGT]?( [msgAKNJWCVFSTHLlMB] | mol | cd | Hz | Pa | eV | bar | rad | [Oo]hms? | Wh
        | Ah | Nm | cal | Torr | Bq | Gy | Sv | Da | Oe )[23]?
    | Å | h | d | (?i: [mun]?sec(ond)?s? | min(ute)?s? | hours? | hrs? | days? | y(ea)?rs? | deg.*
        | (milli|micro|kilo)?(volt|amp|ampere|watt|met(er|re)|gram|second|newton)s? | kelvin
        | celsius | counts? | cts | cps | rpm | pp[mbt] | psi | atm | mmHg | dB\w? | a\.?\ ?u\.?
        | arb.* | units? | percent | px | pixels? | ft | in | lbf?s? | mph | lu?x | OD | abs | RFU
        | weeks? | months? | cells | cycles | unitless | dimensionless | index | number
        | USD | EUR | int(eger)?\d* | float\d* | double | real | numeric | avg | smp )
    """,
    re.VERBOSE,
)


def number(cell: str, mark: str) -> float | None:
    """The cell's value, if it is a number with this decimal mark. Digits may be in thousands."""
    text = (cell if cell.isascii() and "'" not in cell else cell.translate(_TO_ASCII)).strip()
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def is_number(cell: str) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or says that it has no value. `nA` and `Na` are not `NA`."""
    return _MISSING.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or is_missing(cell)


def is_failed_reading(cell: str) -> bool:
    """Whether the cell is what an instrument writes in place of a reading, such as `OVERLOAD`."""
    return _FAILED_READING.fullmatch(cell) is not None


def is_timestamp(cell: str) -> bool:
    """Whether the cell starts with a date or a time of day."""
    return _TIMESTAMP.match(cell) is not None


def looks_numeric(cell: str) -> bool:
    """Whether the cell is a number, or was meant as one: `<0.5`, `12%` or `1.O`."""
    if not _STARTS_AS_NUMBER.match(cell):
        return is_number(cell)
    return is_number(cell) or not (_NAME_WITH_DIGITS.match(cell) or is_timestamp(cell))


def is_unit(cell: str) -> bool:
    return (
        _UNIT.fullmatch(cell) is not None and not is_missing(cell) and not is_failed_reading(cell)
    )
