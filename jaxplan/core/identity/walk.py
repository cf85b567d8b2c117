"""The traversal of Python objects, and what a function holds, found without running it."""

import builtins
import collections
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from jaxplan.core.identity.bytecode import Read, summarise
from jaxplan.core.identity.libraries import release

T = TypeVar("T")

_ADDERS = frozenset({"append", "appendleft", "extend", "add"})
# Names, places, documentation and caches. `update_wrapper` copies `_jit_info` onto wrappers, and
# pydantic derives these from a model's fields and methods, with addresses in them.
_NOTES = frozenset(
    """__module__ __name__ __qualname__ __doc__ __annotations__ __annotate__ __annotate_func__
    __annotations_cache__ __type_params__ __firstlineno__ __static_attributes__ __dict__ __weakref__
    __slotnames__ __orig_bases__ __orig_class__ __parameters__ __dataclass_params__ __signature__
    __file__ __cached__ __path__ __spec__ __loader__ __package__ __builtins__ __warningregistry__
    __pydantic_core_schema__ __pydantic_validator__ __pydantic_serializer__
    __pydantic_parent_namespace__ __pydantic_setattr_handlers__
    _abc_impl _jit_info""".split()  # noqa: SIM905
)


def walk(root: T, visit: Callable[[T, int], Iterable[T] | None]) -> None:
    """Visit `root` and what it holds, depth first, and to any depth: this does not recurse.

    `visit(item, depth)` gives the parts to go into, if any. It has to end cycles itself. If it is
    a generator, it goes on after a `yield` once all of that part has been visited.
    """
    path = [iter((root,))]
    while path:
        for item in path[-1]:
            if (parts := visit(item, len(path) - 1)) is not None:
                path.append(iter(parts))
                break
        else:
            path.pop()


class Content(NamedTuple):
    """What an object consists of: a label, and the objects that it holds."""

    label: str
    parts: Sequence[Any] = ()
    ordered: bool = True


ABSENT = Content("absent")
"""Stands for the value of a name that is not bound."""


class CapturedVariable(NamedTuple):
    """A global or a captured variable that a function reads."""

    read: Read
    value: Any
    is_own_state: bool
    """Whether the function assigns it or adds to it, as it would a counter or a log."""


def attributes_in(state: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The items of a `__dict__` in order, without names, places, documentation and caches."""
    return [(name, state[name]) for name in sorted(state.keys() - _NOTES, key=str)]


def closure_of(fn: FunctionType) -> dict[str, Any]:
    """The captured variables of `fn` that have been assigned."""
    values = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def variables_of(fn: FunctionType) -> Iterator[CapturedVariable]:
    """What `fn` reads by name. Of a user's module, that is only the attribute that it takes."""
    summary, closure = summarise(fn.__code__), closure_of(fn)
    for read in summary.reads:
        if not read.is_global:
            value = closure.get(read.name, ABSENT)
        elif read.name == "__name__":
            value = ABSENT
        else:
            value = fn.__globals__.get(read.name, vars(builtins).get(read.name, ABSENT))
        for name in read.attributes:
            if not isinstance(value, ModuleType) or release(value.__name__):
                break
            value = getattr(value, name, ABSENT)
        is_log = isinstance(value, list | set | collections.deque) and _ADDERS & {*read.attributes}
        yield CapturedVariable(read, value, bool(is_log) or read.name in summary.assigned)


def imports_of(fn: FunctionType) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each import inside `fn`, and what it gives. A user's module is imported to see that."""
    for written, names in summarise(fn.__code__).imports:
        values: list[Any]
        try:
            name = importlib.util.resolve_name(written, fn.__globals__.get("__package__"))
            if library := release(name):
                values = [Content(library)]
            else:
                module = builtins.__import__(name, fromlist=names)
                values = [getattr(module, item, ABSENT) for item in names] or [module]
        except ImportError:
            values = [ABSENT]
        yield written, tuple(values)
