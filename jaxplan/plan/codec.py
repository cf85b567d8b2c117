"""Plans as JSON: `"Empty"`, or an object with one key, the variant's name."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from jaxplan.core.errors import PlanError, suggest
from jaxplan.plan.fields import (
    MAX_DEPTH,
    BodyTerminal,
    Exhaust,
    Tag,
    WhenSignaled,
    WorkerId,
    too_deep,
)

T = TypeVar("T", bound=type)
_VARIANTS: dict[str, Any] = {}
_GROUPS = ("Sequence", "Parallel")
_CONDITIONS = {cls.__name__: cls for cls in (WhenSignaled, Exhaust, BodyTerminal)}
_TARGETS = {cls.__name__: cls for cls in (WorkerId, Tag)}
_DEFAULTS: dict[str, Any] = {
    "handoffs": [],
    "until": {"type": "BodyTerminal"},
    "carry_from": None,
    "max_iterations": None,
}


def variant(cls: T) -> T:
    """Give a variant its form in JSON, which is made of its name and its fields."""
    _VARIANTS[cls.__name__] = cls
    return cls


def to_json(plan: object) -> str:
    return json.dumps(_encode(plan))


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if not is_dataclass(value):
        return value
    name = type(value).__name__
    content = {field.name: _encode(getattr(value, field.name)) for field in fields(value)}
    if name in _CONDITIONS:
        return {"type": name} | content
    if name in _GROUPS or name in _TARGETS:
        return {name: content.popitem()[1]}
    if content.get("handoffs") == []:
        del content["handoffs"]
    return {name: content} if content else name


def from_json(text: str | bytes) -> Any:
    if not isinstance(text, str | bytes | bytearray):
        raise _expected("plan", "JSON text", text)
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep("the plan") from None
    except ValueError as error:
        raise PlanError(
            f"the plan is not JSON: {error}.", "Pass the text that to_json() gives."
        ) from error
    return _plan(data, "plan", 1)


def _expected(place: str, what: str, got: Any) -> PlanError:
    return PlanError(f"at {place}: expected {what}, but got {reprlib.repr(got)}.")


def _choose(options: Mapping[str, Any], name: Any, place: str, what: str) -> Any:
    if not isinstance(name, str) or name not in options:
        raise PlanError(
            f"at {place}: {reprlib.repr(name)} is not one of the {what}.",
            suggest(name, options, what),
        )
    return options[name]


def _tagged(options: Mapping[str, Any], data: Any, place: str, what: str) -> tuple[Any, Any, str]:
    """The class that the only key of `data` names, what that key holds, and its place."""
    if not isinstance(data, dict) or len(data) != 1:
        raise _expected(place, f"an object with one key, naming one of the {what}", data)
    ((name, content),) = data.items()
    return _choose(options, name, place, what), content, f"{place}.{name}"


def _make(cls: Any, place: str, *values: Any) -> Any:
    try:
        return cls(*values)
    except PlanError as error:
        raise PlanError(f"at {place}: {error.problem}", error.remedy) from None


def _items(data: Any, place: str) -> list[tuple[Any, str]]:
    if not isinstance(data, list):
        raise _expected(place, "a list", data)
    return [(item, f"{place}[{i}]") for i, item in enumerate(data)]


def _plan(data: Any, place: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise too_deep(f"at {place[:60]}...{place[-60:]}: the plan")
    if data == "Empty":
        return _VARIANTS[data]()
    with_fields = {name: cls for name, cls in _VARIANTS.items() if name != "Empty"}
    cls, content, place = _tagged(with_fields, data, place, "variants")
    if cls.__name__ in _GROUPS:
        return cls([_plan(item, where, depth + 1) for item, where in _items(content, place)])
    return _record(cls, content, place, depth)


def _record(cls: Any, data: Any, place: str, depth: int) -> Any:
    """An instance of `cls` from an object that has its fields."""
    if not isinstance(data, dict):
        raise _expected(place, "an object", data)
    names = dict.fromkeys(field.name for field in fields(cls))
    for name in data:
        _choose(names, name, place, "fields")
    given, values = _DEFAULTS | data, []
    for name in names:
        if name not in given:
            raise PlanError(f"at {place}: the field {name!r} is missing.")
        values.append(_field(name, given[name], f"{place}.{name}", depth))
    return _make(cls, place, *values)


def _field(name: str, data: Any, place: str, depth: int) -> Any:
    match name:
        case "body" | "plan":
            return _plan(data, place, depth + 1)
        case "arms" | "handoffs":
            pairs = []
            for pair, where in _items(data, place):
                if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
                    raise _expected(where, "[label, plan]", pair)
                pairs.append((pair[0], _plan(pair[1], f"{where}[1]", depth + 1)))
            return pairs
        case "until":
            if not isinstance(data, dict) or "type" not in data:
                raise _expected(place, 'an object with a "type"', data)
            cls = _choose(_CONDITIONS, data["type"], f"{place}.type", "conditions")
            return _record(cls, {k: item for k, item in data.items() if k != "type"}, place, depth)
        case "target":
            cls, content, place = _tagged(_TARGETS, data, place, "targets")
            return _make(cls, place, content)
    return data
