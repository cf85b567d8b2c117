"""A hash of what a function traces to: its equations, its constants and users' derivative rules.

It sees whatever a kernel took from outside its code as it was traced, such as a file. It is equal
across processes, and leaves out names, places in the source and the choice of backend. Callbacks
count only by their types, so it goes beside a fingerprint of the code and does not replace one.
"""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxplan.control.tracing.staging import Staged, pull_back, push_forward, scatter, select
from jaxplan.core.host import is_key
from jaxplan.core.identity import fingerprint
from jaxplan.core.identity.arrays import digest_bytes
from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.jaxprs import has_users_rule
from jaxplan.core.settings import current_numerics
from jaxplan.core.values import is_inexact

_NOTES = frozenset({"name", "np_printoptions", "logging_record"})
_UNHASHED_FIELDS = ("record_paths", "bound")
"""Those of an `Iteration` that say nothing of what a traced function computes."""
_STORED_AS = {"iteration": "it", "is_batched": "laned"}
"""How some parameters of our primitives are spelt in digests, which stored trials' ids include."""


def trace_digest(closed: core.ClosedJaxpr) -> str:
    """The digest includes the settings of JAX that are now in force."""
    return _hash([_Reader(reads_rules=True).value(closed), repr(current_numerics())])


class _Reader:
    def __init__(self, reads_rules: bool) -> None:
        self._reads_rules = reads_rules
        self._known: dict[int, tuple[Any, str]] = {}

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.value, value))})"
        if id(value) not in self._known:
            self._known[id(value)] = value, self._object(value)
        return self._known[id(value)][1]

    def _object(self, value: Any) -> str:
        if isinstance(value, core.ClosedJaxpr | Staged):
            return _hash([self._jaxpr(value.jaxpr), *map(self.value, value.consts)])
        if isinstance(value, core.Jaxpr):
            return self._jaxpr(value)
        if isinstance(value, jax.core.ShapedArray | jax.ShapeDtypeStruct):
            return f"{value.dtype}{value.shape}"
        if isinstance(value, np.dtype | enum.Enum):
            return str(value)
        if isinstance(value, jax.core.Tracer):
            return fingerprint(value)
        if isinstance(value, jax.Array | np.generic) or hasattr(type(value), "__array__"):
            return _array(value)
        if isinstance(value, frozenset):
            return repr(sorted(map(self.value, value)))
        kind = type(value)
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith(("jax.", "jaxplan.")):
            names = (field.name for field in dataclasses.fields(kind))
            fields = (getattr(value, name, None) for name in names if name not in _UNHASHED_FIELDS)
            # Their text is names, and the backend.
            return self.value([field for field in fields if not isinstance(field, str)])
        return kind.__name__

    def _jaxpr(self, jaxpr: core.Jaxpr) -> str:
        """Weak types count only by the dtypes that they lead to."""
        names: dict[Any, str] = {}
        lines: list[str] = []

        def name(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return self.value(atom.aval) + _array(atom.val)
            return names[atom]

        def declare(variables: Any) -> str:
            names.update({v: f"{len(lines)}.{i}" for i, v in enumerate(variables)})
            return ",".join(self.value(v.aval) for v in variables)

        lines.append(declare([*jaxpr.constvars, *jaxpr.invars]))
        for eqn in jaxpr.eqns:
            primitive, operands = eqn.primitive.name, list(map(name, eqn.invars))
            if primitive == "convert_element_type" and _keeps_dtype(eqn):
                names[eqn.outvars[0]] = operands[0]
                continue
            params = [
                f"{key}={self.value(param)}"
                for key, param in sorted((_STORED_AS.get(k, k), v) for k, v in eqn.params.items())
                if key not in _NOTES and key != "weak_type"
            ]
            # A library's rule counts by the library's version, and may be slow to trace.
            if self._reads_rules and has_users_rule(eqn):
                params.append(_rule(jaxpr, eqn))
            lines.append(f"{declare(eqn.outvars)}={primitive}{params}{operands}")
        return _hash([*lines, *map(name, jaxpr.outvars)])


def _keeps_dtype(eqn: Any) -> bool:
    return bool(eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype)


def _rule(jaxpr: core.Jaxpr, eqn: Any) -> str:
    """JAX traces a rule only when it is needed, which may be long after an edit."""
    variables = [core.Var(atom.aval) for atom in eqn.invars]
    names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    only = [eqn.replace(invars=variables)]
    alone = core.Jaxpr((), variables, eqn.outvars, only, eqn.effects, names)

    def call(*args: Any) -> Any:
        return jax.core.eval_jaxpr(alone, (), *args)

    def derivative(*args: Any) -> Any:
        wrt = tuple(i >= eqn.params["num_consts"] and is_inexact(x) for i, x in enumerate(args))
        if eqn.primitive.name == "custom_jvp_call":
            return push_forward(call, args, scatter(select(args, wrt), wrt))
        return pull_back(call, args, wrt, [x if is_inexact(x) else None for x in call(*args)])

    try:
        traced = jax.make_jaxpr(derivative)(*(v.aval for v in variables))
    except Exception:  # A rule may refuse, and it does no harm until it is used.
        return "no derivative"
    return _Reader(reads_rules=False).value(traced)  # A rule usually calls its own function.


def _array(value: Any) -> str:
    if isinstance(value, jax.Array) and is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{digest_bytes(array)}"


def _hash(lines: list[str]) -> str:
    return hash_text("\n".join(lines))
