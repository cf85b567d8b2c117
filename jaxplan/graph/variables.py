"""Binding the variables that functions name, which Python looks up only as they run.

A graph's kernels run long after their nodes are made, and a `for` loop has moved on by then. So
the values are noted with the node. While the variables still hold them, the user's own functions
are used, which keeps their identity and their names. Otherwise, copies that hold the old values.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import jax
from jax.tree_util import Partial

from jaxplan.core.identity.bytecode import summarise
from jaxplan.core.identity.libraries import is_from_index
from jaxplan.core.identity.policies import is_kernel
from jaxplan.core.identity.walk import closure_of
from jaxplan.core.values import PyTree

Rebound = Sequence[tuple[FunctionType, str, Any]]
"""Variables that have changed: the function that names each, its name, and what it held."""

_UNBOUND: Any = object()
_DEFAULTS = "__defaults__"
_JIT = type(jax.jit(abs))


class _Function:
    """A function's variables, as they were. A keyword's default is named `keyword=`."""

    bound: dict[str, Any]
    """Those of `values` that are not left live. The snapshot sets it."""

    def __init__(self, fn: FunctionType, earlier: Mapping[str, Any]) -> None:
        self.fn, self.code = fn, fn.__code__
        self.cells = dict(zip(self.code.co_freevars, fn.__closure__ or (), strict=True))
        is_library = is_from_index(fn.__globals__.get("__name__"))
        reads = () if is_library else summarise(self.code).reads
        self.globals = [read.name for read in reads if read.is_global]
        self.assigned = summarise(self.code).assigned if self.cells or not is_library else ()
        self.values = self.read() | dict(earlier)

    def read(self) -> dict[str, Any]:
        fn = self.fn
        values = {name: fn.__globals__.get(name, _UNBOUND) for name in self.globals}
        if self.cells:
            values |= dict.fromkeys(self.cells, _UNBOUND) | closure_of(fn)
        values[_DEFAULTS] = fn.__defaults__
        return values | {f"{name}=": value for name, value in (fn.__kwdefaults__ or {}).items()}

    def place(self, name: str) -> Any:
        """The same for every function that shares the variable."""
        return id(self.cells[name]) if name in self.cells else (id(self.fn.__globals__), name)


class Snapshot:
    """What the variables of `roots`, and of the functions that those hold, are bound to now.

    A variable is left live if it is unbound, or if one of these functions assigns it. `rebound`
    has values to take in place of the present ones.
    """

    def __init__(self, roots: tuple[Any, ...], rebound: Rebound = ()) -> None:
        self.roots = roots
        self._functions: list[_Function] = []
        self._holders: dict[int, list[Any]] = {id(root): [] for root in roots}
        pending = list({id(root): root for root in roots}.values())
        while pending:
            holder = pending.pop()
            if type(holder) is FunctionType:
                earlier = {name: value for fn, name, value in rebound if fn is holder}
                self._functions.append(_Function(holder, earlier))
                parts: Iterable[Any] = self._functions[-1].values.values()
            else:
                parts = _parts(holder)
            for part in filter(_may_hold_code, parts):
                if id(part) not in self._holders:
                    pending.append(part)
                self._holders.setdefault(id(part), []).append(holder)
        live = {each.place(name) for each in self._functions for name in each.assigned}
        for each in self._functions:
            held = each.values.items()
            each.bound = {n: v for n, v in held if v is not _UNBOUND and each.place(n) not in live}
        self._first = [value for each in self._functions for value in each.values.values()]
        self._latest: tuple[list[Any], tuple[Any, ...]] = [] if rebound else self._first, roots

    def _read(self) -> list[Any]:
        return [value for each in self._functions for value in each.read().values()]

    def is_current(self) -> bool:
        return _are_same(self._first, self._read())

    def rebound(self) -> Rebound:
        changed = []
        for each in self._functions:
            now, old = each.read(), each.bound.items()
            changed += [(each.fn, n, v) for n, v in old if now.get(n, _UNBOUND) is not v]
        return changed

    def restored(self) -> tuple[Any, ...]:
        """The roots as they were: each itself, unless a variable that it reaches has changed."""
        now, (seen, roots) = self._read(), self._latest
        if not _are_same(seen, now):
            roots = self._copy(self._holding(fn for fn, _, _ in self.rebound()))
            self._latest = now, roots
        return roots

    def _holding(self, changed: Iterable[Any]) -> set[int]:
        """The ids of `changed`, and of all that leads to them."""
        found: set[int] = set()
        pending = list(changed)
        while pending:
            if id(part := pending.pop()) not in found:
                found.add(id(part))
                pending += self._holders[id(part)]
        return found

    def _copy(self, stale: set[int]) -> tuple[Any, ...]:
        """Functions are made empty and then filled, because they may name each other."""
        functions = [(each, each.bound) for each in self._functions if id(each.fn) in stale]
        copies: dict[int, Any] = {}

        def copied(value: Any) -> Any:
            if id(value) in stale and id(value) not in copies:
                copies[id(value)] = _with_parts(value, list(map(copied, _parts(value))))
            return copies.get(id(value), value)

        scopes: dict[int, dict[str, Any]] = {}
        for each, bound in functions:
            scope = each.fn.__globals__
            held = [(bound[name], scope.get(name)) for name in each.globals if name in bound]
            if any(old is not new or id(old) in stale for old, new in held):
                scope = scopes.setdefault(id(scope), dict(scope))
            cells = tuple(CellType() if n in bound else cell for n, cell in each.cells.items())
            made = copies[id(each.fn)] = FunctionType(each.code, scope, closure=cells)
            for attribute in functools.WRAPPER_ASSIGNMENTS:
                setattr(made, attribute, getattr(each.fn, attribute))
        for each, bound in functions:
            made, values = copies[id(each.fn)], {name: copied(v) for name, v in bound.items()}
            vars(made).update({name: copied(value) for name, value in vars(each.fn).items()})
            made.__defaults__ = values[_DEFAULTS]
            made.__kwdefaults__ = {n[:-1]: v for n, v in values.items() if n[-1] == "="} or None
            for name, cell in zip(each.cells, made.__closure__ or (), strict=True):
                if name in values:
                    cell.cell_contents = values[name]
            if made.__globals__ is not each.fn.__globals__:
                made.__globals__.update({n: values[n] for n in each.globals if n in values})
        return tuple(map(copied, self.roots))


_snapshots: WeakValueDictionary[tuple[int, ...], Snapshot] = WeakValueDictionary()


def snapshot(roots: tuple[Any, ...]) -> Snapshot:
    """A snapshot of now. The nodes of one function share it, for as long as nothing changes."""
    key = tuple(map(id, roots))
    found = _snapshots.get(key)
    if found is None or not found.is_current():
        found = _snapshots[key] = Snapshot(roots)
    return found


def functions_in(tree: PyTree) -> list[Any]:
    """The functions among a kernel's literal arguments. A `Partial` keeps its own in no leaf."""
    found = []
    for leaf in jax.tree.leaves(tree, is_leaf=_is_partial):
        if _is_partial(leaf):
            found += functions_in(_parts(leaf))
        elif type(leaf) is FunctionType or _parts(leaf):
            found.append(leaf)
    return found


def call_replacing(
    fn: Callable[..., Any], old: Sequence[Any], new: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`fn` on these arguments, with each of the functions `new` in the place of one of `old`."""
    copies = dict(zip(map(id, old), new, strict=True))

    def replace(leaf: Any) -> Any:
        if _is_partial(leaf):
            return _with_parts(leaf, jax.tree.map(replace, _parts(leaf), is_leaf=_is_partial))
        return copies.get(id(leaf), leaf)

    args, kwargs = jax.tree.map(replace, (args, kwargs), is_leaf=_is_partial)
    return fn(*args, **kwargs)


def _is_partial(node: Any) -> bool:
    return type(node) is Partial


def _are_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _may_hold_code(value: Any) -> bool:
    return callable(value) or isinstance(value, tuple)


def _parts(holder: Any) -> Sequence[Any]:
    """What a wrapper of functions is made of. Any other object is not looked into."""
    kind = type(holder)
    if kind is tuple or (isinstance(holder, tuple) and hasattr(kind, "_make")):
        return holder
    if kind is functools.partial or kind is Partial:
        return [holder.func, *holder.args, *holder.keywords.values()]
    if kind is MethodType:
        return [holder.__func__]
    if kind is _JIT:
        return [holder.__wrapped__]
    if kind is jax.custom_jvp or kind is jax.custom_vjp:
        return list(vars(holder).values())
    return [holder.fn] if is_kernel(kind) and not holder.host else ()


def _with_parts(holder: Any, parts: Sequence[Any]) -> Any:
    """A wrapper like `holder`, made of `parts`."""
    kind = type(holder)
    if isinstance(holder, tuple):
        return tuple(parts) if kind is tuple else kind._make(parts)
    if isinstance(holder, functools.partial):
        count = 1 + len(holder.args)
        return kind(*parts[:count], **dict(zip(holder.keywords, parts[count:], strict=True)))
    if kind is MethodType:
        return MethodType(parts[0], holder.__self__)
    if kind is _JIT:
        state = holder.__getstate__()
        return jax.jit(
            parts[0], **{key: state[key] for key in ("static_argnums", "static_argnames")}
        )
    if is_kernel(kind):
        return kind(parts[0], holder.name, holder.differentiable, holder.host, holder.cache)
    made = copy.copy(holder)
    vars(made).update(zip(vars(holder), parts, strict=True))
    return made
