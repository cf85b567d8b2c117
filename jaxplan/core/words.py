"""Words such as `no` and `off`, which are text in YAML 1.2, and so would be true to Python."""

from typing import Any, NoReturn

from jaxplan.core.errors import ConfigError

_TRUE = frozenset({"yes", "y", "on", "true", "enabled"})
_FALSE = frozenset({"no", "n", "off", "false", "disabled"})


def is_truth_word(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _TRUE | _FALSE


def spelt_out(text: str) -> str:
    """What to write for the bool that `text` seems to mean."""
    if not is_truth_word(text):
        return "true or false"
    return "true" if text.strip().lower() in _TRUE else "false"


class Word(str):
    """Such a word, where text or a bool may be wanted. It is text, but neither true nor false."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            f"the text {str(self)!r}, from the config, is used as a bool.",
            f"Write {spelt_out(self)}. If it is meant as text, annotate its parameter with str.",
        )
