"""What a config may hold."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from jaxplan.core.errors import suggest
from jaxplan.core.values import describe
from jaxplan.sweep.document import Key
from jaxplan.sweep.text import Place

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        """A section whose lines are all commented out is as good as absent."""
        if not isinstance(data, dict):
            return data
        sections = {"params", "sweep", "grid"}.intersection(cls.model_fields)
        return {k: v for k, v in data.items() if v is not None or k not in sections}


class Objective(_Section):
    minimize: str | None = None
    maximize: str | None = None
    over_seeds: Literal["mean", "best"] = "mean"

    @pydantic.model_validator(mode="after")
    def _has_one_direction(self) -> Self:
        if (self.minimize is None) == (self.maximize is None):
            raise ValueError("it takes one of minimize and maximize")
        return self

    @property
    def output(self) -> str:
        return self.minimize or self.maximize or ""


class Sweep(_Section):
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    seeds: Count | Annotated[list[Seed], Field(min_length=1)] = 1
    objective: Objective | None = None
    lanes: Count | None = None


class Settings(_Section):
    experiment: str
    precision: Literal["float32", "float64"] = "float32"
    seed: Seed = 0
    params: dict[str, Any] = {}
    sweep: Sweep = Sweep()


_SECTIONS: dict[Key, type[_Section]] = {
    (): Settings,
    ("sweep",): Sweep,
    ("sweep", "objective"): Objective,
}


def validate(data: Any, place_of: Callable[[Key], Place]) -> Settings:
    try:
        return Settings.model_validate(data)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and its spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = first["loc"]
    if key[:2] == ("sweep", "seeds"):
        problem = f"'sweep.seeds' is {describe(data['sweep']['seeds'])}."
        raise place_of(key).error(
            problem, "Give a count of at least 1, or a list of integers, without quotes."
        )
    name, place = ".".join(map(str, key)), place_of(key)
    if first["type"] == "extra_forbidden":
        fix = suggest(key[-1], _SECTIONS[key[:-1]].model_fields, "keys here")
        raise place.error(f"unknown key {name!r}.", fix)
    if first["type"] == "missing":
        raise place.error(f"the key {name!r} is missing.", "Write experiment: file.py:build.")
    expected = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if first["type"] in ("model_type", "dict_type"):
        expected = "it should hold keys and values"
    raise place.error(f"{name!r} is {describe(first['input'])}, but {expected}.")
