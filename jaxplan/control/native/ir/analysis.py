"""What a finished function needs: which values are used, which differ between slots, and memory."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jaxplan.control.native.ir.flow import Routine
from jaxplan.control.native.ir.memory import Memory
from jaxplan.control.native.ir.values import LexicalScope, Value

BLOCKS = ("loop", "if")
CALLS = ("call", "rare_call")
ALIGNMENT = 64
_ACROSS_SLOTS = ("any", "bits", "first")


def statements(scope: LexicalScope) -> Iterator[Value]:
    """Those of a scope and of the scopes in it, in order."""
    for value in scope.body:
        yield value
        if value.op in BLOCKS:
            yield from statements(value.attr.scope)


def used(scope: LexicalScope, results: Iterable[Value] = ()) -> set[Value]:
    """The statements that `results` and the kernel's outputs depend on."""
    everything = list(statements(scope))
    waiting = [*results, *(s for s in everything if s.op == "store" and s.attr.kind == "output")]
    needed: set[Value] = set()
    read: set[Memory] = set()
    while waiting:
        if (value := waiting.pop()) in needed:
            continue
        needed.add(value)
        waiting += value.args
        if value.scope.owner is not None:
            waiting.append(value.scope.owner)
        if value.op == "loop":
            waiting += [s for s in value.attr.scope.body if s.op == "leave"]
        elif value.op == "load" and value.attr not in read:
            read.add(value.attr)
            waiting += value.attr.stores
    return needed | {s for s in everything if s.op == "allocate" and s.attr in read}


def varying(
    scope: LexicalScope, live: set[Value], sources: Sequence[Value] = ()
) -> set[Value | Memory]:
    """The values and variables that may differ between slots, if the `sources` do."""
    differing: set[Value | Memory] = set(sources)
    rest = [s for s in statements(scope) if s in live and s.op not in _ACROSS_SLOTS]
    while True:
        before = len(differing)
        for value in rest:
            if value.op == "ramp" or not differing.isdisjoint(value.args):
                differing.add(value)
                if value.op == "store" and value.attr.kind == "variable":
                    differing.add(value.attr)
            elif value.op in ("load", "store"):
                is_one_slot = len(value.args) in (2, 4)
                if value.attr in differing or (value.attr.kind == "private" and not is_one_slot):
                    differing.add(value)
        if len(differing) == before:
            return differing
        rest = [s for s in rest if s not in differing]


def work(scope: LexicalScope, live: set[Value], vectors: set[Value | Memory] | None = None) -> int:
    """The operations in one run of `scope`, or only those in `vectors`.

    A loop whose length depends on data counts as one pass.
    """
    total = 0
    for value in scope.body:
        if value not in live or (value.op in ("load", "store") and value.attr.kind == "variable"):
            continue
        if value.op in BLOCKS:
            total += value.attr.trips * work(value.attr.scope, live, vectors)
        elif vectors is None or value in vectors:
            total += _length(value.attr) if value.op == "call" else 1
    return total


@functools.cache
def _length(routine: Routine) -> int:
    return work(routine.scope, used(routine.scope, routine.results))


def lay_out(scope: LexicalScope, live: set[Value], slots: int) -> tuple[dict[Memory, int], int]:
    """Where each scratch array starts, and the bytes of all. A dead array's place is reused.

    Only by an array with elements of the same size, though. The threads of a warp interleave their
    elements and need not be in step, so each byte has to belong to one thread throughout.
    """
    offsets: dict[Memory, int] = {}
    taken: dict[Memory, tuple[int, int]] = {}
    totals: Counter[int] = Counter()

    def touched(value: Value) -> Iterator[Memory]:
        inner = statements(value.attr.scope) if value.op in BLOCKS else [value]
        return (s.attr for s in inner if s.op in ("load", "store") and s in live)

    def place(memory: Memory) -> None:
        item = memory.dtype.itemsize
        size = memory.size * item * (slots if memory.kind == "private" else 1)
        size, start = -(-size // ALIGNMENT) * ALIGNMENT, 0
        for first, end in sorted(span for m, span in taken.items() if m.dtype.itemsize == item):
            if start + size <= first:
                break
            start = end
        offsets[memory], taken[memory] = start, (start, start + size)
        totals[item] = max(totals[item], start + size)

    def visit(scope: LexicalScope) -> None:
        body = [value for value in scope.body if value in live]
        own = {value.attr for value in body if value.op == "allocate"}
        last = {m: value for value in body if own for m in touched(value) if m in own}
        endings: dict[Value, list[Memory]] = {}
        for memory, value in last.items():
            endings.setdefault(value, []).append(memory)
        for value in body:
            if value.op == "allocate":
                place(value.attr)
            elif value.op in BLOCKS:
                visit(value.attr.scope)
            for memory in endings.get(value, ()):
                del taken[memory]

    visit(scope)
    bases = {item: sum(totals[other] for other in totals if other < item) for item in totals}
    return {m: bases[m.dtype.itemsize] + at for m, at in offsets.items()}, totals.total()
