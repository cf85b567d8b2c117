"""What a config may hold."""

import math
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from jaxplan.core.errors import suggest
from jaxplan.core.values import describe
from jaxplan.sweep.config.document import Key
from jaxplan.sweep.config.origin import Origin

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=1)]
Values = Annotated[list[Any], Field(min_length=1)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Bell = Interval
"""A mean and a standard deviation."""
Integers = Annotated[
    list[Annotated[int, Field(ge=-(2**53), le=2**53)]], Field(min_length=2, max_length=2)
]

TARGETS = ("function", "experiment")
"""The keys that name a config's code. It has one of them."""
_FARTHEST_DRAW = 13
"""More deviations from the mean than a normal draw made of 53-bit numbers can be."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        """A section whose lines are all commented out is as good as absent."""
        if not isinstance(data, dict):
            return data
        sections = {"params", "sweep", "grid", "zip"}.intersection(cls.model_fields)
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

    @property
    def direction(self) -> str:
        return "minimize" if self.maximize is None else "maximize"


class Distribution(_Section):
    """Bounds are inclusive. A log-normal's mean and deviation are those of the logarithm."""

    uniform: Interval | None = None
    log_uniform: Interval | None = None
    int_uniform: Integers | None = None
    int_log_uniform: Integers | None = None
    normal: Bell | None = None
    log_normal: Bell | None = None
    choice: Values | None = None

    @pydantic.model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"it takes one of {', '.join(type(self).model_fields)}")
        if self.is_normal:
            mean, deviation = self.numbers
            farthest = mean + _FARTHEST_DRAW * deviation
            if not (deviation >= 0 and math.isfinite(abs(mean) + _FARTHEST_DRAW * deviation)):
                raise ValueError("it takes a finite mean, and a deviation that is not negative")
            if self.is_log and farthest > math.log(sys.float_info.max):
                raise ValueError("its draws overflow: give the mean and deviation of the logarithm")
        elif self.choice is None:
            low, high = self.numbers
            if not (low <= high and math.isfinite(high - low)):
                raise ValueError("its bounds should be finite, with the lower one first")
            if self.is_log and low <= 0:
                raise ValueError("the bounds of a logarithmic range should be positive")
        return self

    @property
    def numbers(self) -> list[Any]:
        """The two bounds, or the mean and the deviation."""
        return next(value for _, value in self if value is not None)

    @property
    def is_log(self) -> bool:
        return bool(self.log_uniform or self.int_log_uniform or self.log_normal)

    @property
    def is_normal(self) -> bool:
        return bool(self.normal or self.log_normal)

    @property
    def is_integer(self) -> bool:
        return bool(self.int_uniform or self.int_log_uniform)


class Random(_Section):
    samples: Count
    space: Annotated[dict[str, Distribution], Field(min_length=1)]
    seed: Seed | None = None


class Search(Random):
    batch: Count = 8


class Prune(_Section):
    loop: str
    metric: str | None = None
    rule: Literal["median"] = "median"
    after: Annotated[int, Field(ge=0)] = 0
    direction: Literal["minimize", "maximize"] | None = None


class SweepSettings(_Section):
    grid: dict[str, Any] = {}
    zip: dict[str, Any] = {}
    random: Random | None = None
    search: Search | None = None
    seeds: Count | Annotated[list[Seed], Field(min_length=1)] = 1
    objective: Objective | None = None
    prune: Prune | None = None
    lanes: Count | None = None


class Settings(_Section):
    extends: None = None
    defaults: None = None
    """Both are merged away by the time that settings are checked."""
    function: str | None = None
    experiment: str | None = None
    precision: Literal["float32", "float64"] = "float32"
    seed: Seed = 0
    params: dict[str, Any] = {}
    sweep: SweepSettings = SweepSettings.model_construct()

    @property
    def target_key(self) -> str:
        """Which of `function` and `experiment` is set."""
        return "experiment" if self.function is None else "function"

    @property
    def target(self) -> str:
        """The code to run, such as `file.py:simulate`."""
        return str(getattr(self, self.target_key))


_SECTIONS: dict[Key, type[_Section]] = {
    (): Settings,
    ("sweep",): SweepSettings,
    ("sweep", "objective"): Objective,
    ("sweep", "random"): Random,
    ("sweep", "search"): Search,
    ("sweep", "prune"): Prune,
}
_EXAMPLES = {
    "samples": "samples: 64",
    "space": "space: {rate: {log_uniform: [1e-4, 1e-1]}}",
    "loop": "loop: and the id of a loop that records the metric",
}


def validate(data: Any, place_of: Callable[[Key], Origin]) -> Settings:
    try:
        settings = Settings.model_validate(data)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and its spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _explained(first, data, place_of(first["loc"])) from None
    if (settings.function is None) == (settings.experiment is None):
        is_missing = settings.function is None
        raise place_of(("function",)).error(
            "the key 'function' or 'experiment' is missing."
            if is_missing
            else "'function' and 'experiment' are both set, but a config takes one.",
            "Write function: file.py:simulate for a JAX function, or "
            "experiment: file.py:build for one that returns a graph.",
        )
    if settings.sweep.search and not settings.sweep.objective:
        raise place_of(("sweep", "search")).error(
            "a search needs an objective.", "Add objective: {minimize: OUTPUT} under sweep."
        )
    return settings


def _explained(fault: Any, data: Any, place: Origin) -> Exception:
    key, kind = fault["loc"], fault["type"]
    name = ".".join(map(str, key))
    if key[:2] == ("sweep", "seeds"):
        problem = f"'sweep.seeds' is {describe(data['sweep']['seeds'])}."
        fix = "Give a count of at least 1, or a list of integers, without quotes."
        return place.error(problem, fix)
    if kind == "extra_forbidden":
        fix = suggest(key[-1], _SECTIONS.get(key[:-1], Distribution).model_fields, "keys here")
        if len(key) == 1 and key[0] in SweepSettings.model_fields:
            fix = "Indent it under sweep."
        return place.error(f"unknown key {name!r}.", fix)
    if kind == "missing":
        return place.error(f"the key {name!r} is missing.", f"Write {_EXAMPLES[key[-1]]}.")
    expected = fault["msg"].removeprefix("Value error, ").partition(" after validation")[0]
    expected = re.sub(r"^[A-Z]\w+ should", "it should", expected)
    hint = None
    if kind in ("model_type", "dict_type"):
        expected = "it should hold keys and values"
        if key[-2:-1] == ("space",):
            hint = "Write {uniform: [low, high]}, or {choice: [...]}."
    if kind in ("int_type", "float_type") and isinstance(fault["input"], str):
        is_reference = "${" in fault["input"]
        hint = "References work only in parameters." if is_reference else "Write it without quotes."
    if kind == "literal_error":
        hint = suggest(fault["input"], fault["ctx"]["expected"].split("'")[1::2], "values")
    return place.error(f"{name!r} is {describe(fault['input'])}, but {expected}.", hint)
