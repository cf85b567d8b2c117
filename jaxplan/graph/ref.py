"""Refs: the values that a graph is written with."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.values import PyTree
from jaxplan.graph.template import Access, Use


class _Draft(Protocol):
    """What a ref asks of the graph that it belongs to."""

    name: str

    def operate(self, fn: Callable[..., Any], operands: Sequence[Any]) -> "Ref": ...
    def index(self, operand: "Ref", key: Any) -> "Ref": ...
    def call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], id: None) -> "Ref": ...


class _Scope(Protocol):
    """The body that a ref was made in."""

    owner: str | None
    is_open: bool

    @property
    def draft(self) -> _Draft: ...


def _operator(fn: Callable[..., Any], reflected: bool = False) -> Callable[..., "Ref"]:
    def method(self: "Ref", *other: Any) -> "Ref":
        operands = (*other, self) if reflected else (self, *other)
        return self._scope.draft.operate(fn, operands)

    return method


_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.matmul: operator.matmul,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}


class Ref:
    """A value that exists only when the graph runs. The methods of a `Graph` give refs.

    Arithmetic, comparisons, `& | ^ ~ @ abs`, `ref[key]`, `ref[a:b, 0]`, `ref.field`, `ref(...)`
    and `ref.unpack(n)` give new refs. An index out of range is an error, and is not clamped.
    Everything else goes through `g.call`: `if ref:` and `jnp.sin(ref)` raise `GraphError`.

    Example:
        >>> g = jp.Graph()
        >>> point = g.input("point")
        >>> g.output(y=2 * point["xs"][-1])
        >>> float(jp.compile(g)(point={"xs": np.arange(3.0)})["y"])
        4.0
    """

    # Its own attributes start with `_`, to leave every field's name free.
    __slots__ = ("_like", "_scope", "_use")

    def __init__(self, scope: _Scope, use: Use, like: PyTree = None) -> None:
        self._scope = scope
        self._use = use
        self._like = like  # The value's outer structure, where that is known while building.

    def _part(self, access: Access, like: PyTree = None) -> "Ref":
        return Ref(self._scope, Use(self._use.node, (*self._use.path, access)), like)

    def __getitem__(self, key: Any) -> "Ref":
        """The ref of an item, or of an array's elements as NumPy would index them."""
        if isinstance(key, np.integer):
            key = int(key)
        if not isinstance(key, int | str):
            return self._scope.draft.index(self, key)
        known: Any = self._like if isinstance(self._like, tuple | list | dict) else ()
        try:
            like = known[key]
        except (LookupError, TypeError):
            like = None
        return self._part(Access("item", key), like)

    def __getattr__(self, name: str) -> "Ref":
        if name.startswith("_"):
            raise AttributeError(name)
        return self._part(Access("field", name), getattr(self._like, name, None))

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Ref":
        """The ref of the result of calling this value, such as an Equinox module, as a kernel."""
        return self._scope.draft.call(self, args, kwargs, None)

    def unpack(self, n: int) -> tuple["Ref", ...]:
        """A ref for each of this value's `n` items. Running fails if it has another number."""
        checked = self._part(Access("unpack", n), self._like)
        return tuple(checked[i] for i in range(n))

    def __len__(self) -> int:
        """The number of items, where building knows it, as for the pair from `value_and_grad`."""
        if not isinstance(self._like, tuple | list):
            self._refuse("has no length", "Write ref.unpack(n), g.map, or g.call(len, ref).")
        return len(self._like)

    def __iter__(self) -> Iterator["Ref"]:
        """The refs of the items, where building knows their number. Otherwise use `unpack`."""
        return (self[i] for i in range(len(self)))

    def _refuse(self, problem: str, fix: str) -> NoReturn:
        raise GraphError(f"{self!r} {problem} while the graph is built.", fix, self._use.node)

    def __bool__(self) -> NoReturn:
        self._refuse(
            "is neither true nor false",
            "Choose with g.branch, stop a loop with jp.Next(carry, until=flag), "
            "and combine flags with & | ~.",
        )

    def _no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(
            "has no value",
            "Apply functions through the graph: write g.call(jnp.sin, ref), not jnp.sin(ref).",
        )

    __array__ = __float__ = __int__ = __complex__ = __index__ = _no_value
    # JAX asks for this, or for `__jax_array__`, when it is handed an unknown object.
    dtype = property(_no_value)

    @property
    def __jax_array__(self) -> NoReturn:
        # `jnp.where(ref, ...)` gives up unless this raises. But `array * ref` defers to `__rmul__`
        # only if it is missing, and JAX's C++ prints any other exception as "ignored".
        asker = sys._getframe(1)
        in_operator = asker.f_locals.get("other") is self
        if in_operator or "__jax_array__" not in asker.f_code.co_consts:
            raise AttributeError("__jax_array__")
        self._no_value()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> "Ref":
        if method != "__call__" or kwargs or ufunc not in _UFUNCS:
            self._no_value()
        return self._scope.draft.operate(_UFUNCS[ufunc], inputs)

    def __repr__(self) -> str:
        return f"Ref({self._use})"

    __hash__ = object.__hash__
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __neg__, __pos__ = _operator(operator.neg), _operator(operator.pos)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__ = _operator(operator.eq)  # type: ignore[assignment]
    __ne__ = _operator(operator.ne)  # type: ignore[assignment]


class Outputs(dict[str, Any]):
    """The outputs of an inlined graph, by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the graph has no output {name!r}; it has {list(self)}")
        return self[name]
