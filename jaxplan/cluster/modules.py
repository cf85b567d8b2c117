"""Which globals of a user's module go to a worker: those that the functions being sent name.

The others may be large, secret, or impossible to pickle.
"""

import dis
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_BY_TEXT = {"getattr", "hasattr", "attrgetter", "methodcaller"}
_WHOLESALE = {"vars", "dir", "__dict__", "getmembers"}


class Needs:
    """What has been learnt over the attempts to pickle one value."""

    def __init__(self) -> None:
        self._attributes: set[str] = set()
        self._texts: set[str] = set()
        self._looks_up_texts = False
        self._whole: set[types.ModuleType] = set()
        self._sent: dict[types.ModuleType, set[str]] = {}
        self._functions: list[types.FunctionType] = []

    def note_function(self, function: types.FunctionType) -> None:
        self._functions.append(function)

    def note_text(self, text: str) -> None:
        self._texts.add(text)

    def part_of(self, module: types.ModuleType) -> dict[str, Any]:
        """The globals that are known to be needed so far."""
        names = self._sent[module] = self._needed(module)
        return {name: vars(module)[name] for name in sorted(names)}

    def are_met(self) -> bool:
        """Whether the latest attempt has sent all that its functions need."""
        while self._sent and self._functions:
            self._read(self._functions.pop())
        return all(names == self._needed(module) for module, names in self._sent.items())

    def _read(self, function: types.FunctionType) -> None:
        steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        self._attributes |= {s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        self._looks_up_texts |= bool(names & _BY_TEXT)
        if names & _WHOLESALE:
            held = [function.__globals__.get(name) for name in names]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # It has not been assigned.
                    held.append(cell.cell_contents)
            self._whole |= {item for item in held if isinstance(item, types.ModuleType)}

    def _needed(self, module: types.ModuleType) -> set[str]:
        names = {name for name in vars(module) if not name.startswith("__")}
        if module in self._whole:
            return names
        return names & (
            self._attributes | self._texts if self._looks_up_texts else self._attributes
        )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def partial_module(name: str) -> types.ModuleType:
    """An empty module, for the worker to fill with what was sent."""

    def missing(attribute: str) -> Any:
        raise AttributeError(
            f"module {name!r} has no attribute {attribute!r} on this worker, which is sent only "
            f"the globals that functions name. Write {name}.{attribute} in the function."
        )

    module = types.ModuleType(name)
    vars(module)["__getattr__"] = missing
    return module
