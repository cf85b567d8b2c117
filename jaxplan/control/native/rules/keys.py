"""PRNG keys, and the hash behind JAX's default generator."""

from typing import Any

import jax

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Index
from jaxplan.control.native.evaluate import Rule, Site
from jaxplan.control.native.flattening.normal_form import Name
from jaxplan.control.native.ir.flow import routine
from jaxplan.control.native.ir.pairs import Element, PairKey
from jaxplan.control.native.ir.values import Value, as_index, where
from jaxplan.control.native.rules.elementwise import mapped

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@routine
def threefry(k0: Value, k1: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    a, b = a + k0, b + k1
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ ((b << turn) | (b >> (32 - turn)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def _hash(site: Site, *operands: Array) -> list[Array]:
    paired = site._replace(types=[Name(site.shape, jax.random.key_dtype("threefry2x32"))])
    pairs = arrays.settled(mapped(paired, lambda *xs: PairKey(*threefry(*xs)), *operands))
    return [mapped(site, lambda key: key.first, pairs), mapped(site, lambda key: key.second, pairs)]


def _wrap(site: Site, words: Array, **_: Any) -> Array:
    def at(index: Index, words: Array) -> Element:
        return PairKey(words.at((*index, 0)), words.at((*index, 1)))

    return arrays.computed(site.shape, site.dtype, at, words)


def _unwrap(site: Site, keys: Array) -> Array:
    def at(index: Index, keys: Array) -> Element:
        key = keys.at(index[:-1])
        return where(as_index(index[-1]).eq(0), key.first, key.second)

    return arrays.computed(site.shape, site.dtype, at, arrays.settled(keys))


RULES: dict[str, Rule] = {"threefry2x32": _hash, "random_wrap": _wrap, "random_unwrap": _unwrap}
