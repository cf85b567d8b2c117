"""What a code object does, without its names, line numbers and docstrings."""

import bisect
import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from jaxplan.core.identity.hashes import content_hash
from jaxplan.core.lru import LRU

_SKIPPED = {"NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN", "MAKE_CELL"}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CLASS_NOTES = {"__doc__", "__firstlineno__", "__qualname__"}
_VARIABLE = {*dis.haslocal, *dis.hasfree}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_KIND = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


class Read(NamedTuple):
    """A global or a captured variable that code reads, with the attributes that it then takes."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


class Import(NamedTuple):
    module: str
    """With leading dots, if it is relative."""
    names: tuple[str, ...]


class Summary(NamedTuple):
    digest: str
    reads: tuple[Read, ...]
    imports: tuple[Import, ...]
    assigned: frozenset[str]
    """The names that it assigns as `global` or `nonlocal`."""


class _Op(NamedTuple):
    name: str
    value: Any
    opcode: int
    offset: int


_summaries: LRU[int, tuple[CodeType, Summary]] = LRU(4096)
"""By id. An entry keeps its code alive, so that no other object takes that id."""


def summarise(code: CodeType) -> Summary:
    """What `code`, and the code nested in it, does and names."""
    return _summaries.get_or_make(id(code), lambda: (code, _summarise(code)))[1]


def _summarise(code: CodeType) -> Summary:
    """Variables are numbered as they first appear, in `code` and the code nested in it."""
    numbers: dict[tuple[bool, str], int] = {}
    reads: dict[Read, None] = {}
    imports: list[Import] = []
    assigned: set[str] = set()

    def number(name: str, is_global: bool = False) -> int:
        return numbers.setdefault((is_global, name), len(numbers))

    def describe(block: CodeType, own_cells: tuple[str, ...]) -> list[Any]:
        own_cells += block.co_cellvars
        ops = list(_operations(block))
        offsets = [op.offset for op in ops]
        lines: list[Any] = [_signature(block), [number(name) for name in _parameters(block)]]
        for i, op in enumerate(ops):
            value = op.value
            if op.name in ("STORE_GLOBAL", "STORE_DEREF") and value not in own_cells:
                assigned.add(value)
            if op.name in _GLOBAL:
                reads[Read(True, value, _attributes(ops, i))] = None
                value = number(value, True) if op.name == "LOAD_GLOBAL" else value
            elif op.opcode in _VARIABLE:
                if value in code.co_freevars and "DEREF" in op.name:
                    reads[Read(False, value, _attributes(ops, i))] = None
                value = number(value)
            elif op.opcode in _JUMPS:
                value = bisect.bisect_left(offsets, value)
            elif isinstance(value, CodeType):
                value = describe(value, own_cells)
            elif op.name == "IMPORT_NAME":
                imports.append(Import("." * ops[i - 2].value + value, ops[i - 1].value or ()))
            elif i + 1 < len(ops) and _stores_note(ops[i + 1]):
                value = None
            else:
                value = _constant(value)
            lines.append((op.name, value))
        for entry in dis.Bytecode(block).exception_entries:  # type: ignore[attr-defined]
            lines.append([bisect.bisect_left(offsets, offset) for offset in entry[:3]])
        return lines

    text = repr(describe(code, ()))
    named = {read.name for read in reads if not read.is_global}
    reads |= {Read(False, name, ()): None for name in code.co_freevars if name not in named}
    text += repr([number(read.name, read.is_global) for read in reads])
    digest = content_hash(text.encode()).hexdigest()
    return Summary(digest, tuple(reads), tuple(imports), frozenset(assigned))


def _operations(code: CodeType) -> Iterator[_Op]:
    for op in dis.get_instructions(code):
        if op.opcode in _VARIABLE and isinstance(op.argval, tuple):
            # Two instructions are fused only if they come from one line.
            names = op.opname.replace("_LOAD", " LOAD").replace("_STORE", " STORE").split()
            for name, value in zip(names, op.argval, strict=True):
                yield _Op(name, value, op.opcode, op.offset)
        elif op.opname not in _SKIPPED:
            value = code.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval
            # The low bits of these arguments are flags, which `argval` leaves out.
            bits = {"LOAD_SUPER_ATTR": 3, "COMPARE_OP": 16}.get(op.opname, 0) & (op.arg or 0)
            if op.opname in ("FORMAT_VALUE", "CONVERT_VALUE"):
                value = op.arg
            yield _Op(op.opname, (value, bits) if bits else value, op.opcode, op.offset)


def _stores_note(op: _Op) -> bool:
    return op.name == "STORE_NAME" and op.value in _CLASS_NOTES


def _attributes(ops: list[_Op], index: int) -> tuple[str, ...]:
    end = index + 1
    while end < len(ops) and ops[end].name in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return tuple(op.value for op in ops[index + 1 : end])


def _parameters(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _signature(code: CodeType) -> tuple[Any, ...]:
    """Parameters may be renamed, but not so that a call by keyword reaches another one."""
    names = code.co_varnames[code.co_posonlyargcount : code.co_argcount]
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    ranks = sorted(range(len(names)), key=names.__getitem__)
    by_keyword = names if code.co_flags & inspect.CO_VARKEYWORDS else ranks
    return code.co_flags & _KIND, code.co_posonlyargcount, by_keyword, keywords


def _constant(value: Any) -> str:
    if isinstance(value, frozenset):  # Its order changes with the process's hash seed.
        return repr(sorted(map(_constant, value)))
    return hex(value) if type(value) is int else repr(value)
