"""Keeping text in a config from being taken for a bool."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxplan.core.words import Word, is_truth_word, spelt_out
from jaxplan.sweep.config.origin import Origin


def is_bool(default: Any) -> bool:
    return isinstance(default, bool) or getattr(default, "dtype", None) == np.dtype(bool)


def guarded(value: Any, name: str, place: Origin, is_flag: bool, is_text: bool) -> Any:
    """The value of the parameter `name`, with no text that could be taken for true in silence."""
    if isinstance(value, list):
        return [guarded(item, name, place, is_flag, is_text) for item in value]
    if isinstance(value, dict):
        return {key: guarded(item, name, place, is_flag, is_text) for key, item in value.items()}
    if isinstance(value, str) and is_flag:
        problem = f"{name} takes true or false, but got the text {value!r}."
        raise place.error(problem, f"Write {spelt_out(value)}.")
    return Word(value) if is_truth_word(value) and not is_text else value


def guarded_arguments(
    build: Callable[..., Any], values: dict[str, Any], place_of: Callable[[str], Origin]
) -> dict[str, Any]:
    """`guarded` for the arguments of `build`, by their annotations, or else their defaults."""
    parameters = inspect.signature(build).parameters
    found = {}
    for name, value in values.items():
        parameter = parameters.get(name) or inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY)
        types = _type_names(parameter.annotation) or {type(parameter.default).__name__}
        is_flag, is_text = types == {"bool"}, "str" in types and not types & {"bool", "Any"}
        found[name] = guarded(value, name, place_of(name), is_flag, is_text)
    return found


def _type_names(annotation: Any) -> set[str]:
    """The types of the items that it allows, but None. It is read as text, which it may be."""
    if annotation is inspect.Parameter.empty:
        return set()
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"\w+\.|(?i:dict|mapping)\[str,", "", text)
    return set(re.findall(r"\w+", text)) - {
        "None",
        "Optional",
        "Union",
        "list",
        "Sequence",
        "tuple",
    }
