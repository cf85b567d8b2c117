"""The keys beside `file:`, which settle what cannot be told from a table itself."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from jaxplan.core.errors import ConfigError, suggest

_FromOne = Annotated[int, Field(ge=1)]
_Lines = Annotated[str, Field(pattern=r"^[1-9][0-9]*-([1-9][0-9]*)?$")]
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_FIXES = {
    "columns": "List names or positions from 1, as in columns: [time, signal] or columns: [1, 3].",
    "decimal": "Write decimal: '.' or decimal: ','.",
    "separator": "Write one character in quotes, as in separator: ';', or tab or space.",
    "header": "Write the number of the line that names the columns, from 1, or header: false.",
    "skip_rows": "Write how many lines to skip at the top, or list lines, as in [2, 10-12, 40-].",
    "missing": "Write missing: nan, or leave it out.",
    "sheet": "Write the sheet's name, or its position from 1.",
}


class TableOptions(BaseModel):
    """How to read one file. What is `None` is found from the file, or else refused."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    columns: Annotated[list[_FromOne | str], Field(min_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    separator: Annotated[str, Field(pattern=r'^[^\p{L}\p{N}"\r\n.+-]$')] | None = None
    """A space stands for any run of spaces and tabs."""
    header: _FromOne | bool | None = None
    skip_rows: Annotated[int, Field(ge=0)] | list[_FromOne | _Lines] = 0
    missing: Literal["nan"] | None = None
    sheet: _FromOne | str | None = None

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value is None:
            return None
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) if isinstance(item, float) else item for item in items]

    @pydantic.field_validator("separator", mode="before")
    @classmethod
    def _as_character(cls, value: Any) -> Any:
        return _SEPARATORS.get(value, value) if isinstance(value, str) else value

    @pydantic.field_validator("missing", mode="before")
    @classmethod
    def _as_word(cls, value: Any) -> Any:
        """`NaN`, and YAML's `.nan`, mean the same."""
        return "nan" if str(value).lower() == "nan" else value

    @pydantic.field_validator("header")
    @classmethod
    def _is_not_true(cls, value: int | bool | None) -> int | bool | None:
        if value is True:
            raise ValueError("true names no line")
        return value

    @property
    def names(self) -> list[str]:
        """The columns that are chosen by name."""
        return [column for column in self.columns or () if isinstance(column, str)]

    def skipped(self, count: int) -> set[int]:
        """The numbers of the lines that `skip_rows` leaves out, in a file of `count` lines."""
        if isinstance(self.skip_rows, int):
            return set(range(1, min(self.skip_rows, count) + 1))
        lines: set[int] = set()
        for item in self.skip_rows:
            ends = [int(end or count) for end in str(item).split("-")]
            lines.update(range(ends[0], min(ends[-1], count) + 1))
        return lines


def parse_options(keys: Mapping[str, Any], where: str) -> TableOptions:
    """The keys beside `file:`, checked. An error starts with `where`."""
    try:
        return TableOptions.model_validate(keys)
    except pydantic.ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key not in _FIXES:
            fix = suggest(key, ["file", *_FIXES], "keys")
            raise ConfigError(f"{where}: unknown key {key!r} beside file.", fix) from None
        raise ConfigError(f"{where}: {key} is {keys[key]!r}.", _FIXES[key]) from None
