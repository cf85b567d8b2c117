"""Random JAX functions, made of every primitive and type that a kernel has.

Floats are kept whole and small for as long as they can be, so that two ways of computing them
agree exactly. Only such values meet a comparison or an index, which would magnify a rounding.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS, COMPLEX = ("float32", "float64"), ("complex64", "complex128")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *INTEGERS, *FLOATS, *COMPLEX)
SHAPES = (
    (),
    (1,),
    (3,),
    (2, 3),
    (4, 1),
    (3, 3),
    (2, 2, 2),
    (37,),
    (5, 9),
    (9, 4),
    (2, 3, 8),
    (16, 2),
)


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        top, bits = np.iinfo(dtype), 8 * dtype.itemsize
        numbers = [0, 1, 2, 3, 7, bits - 1, bits, 100, top.max - 1, top.max, top.min, top.min + 1]
        return np.array(numbers + [-1, -2, -7] * (dtype.kind == "i"), dtype)
    if dtype.kind == "c":
        parts = [0.0, 1.0, -2.0, 0.5]
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    sizes = [0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 127.5, 256.0, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf]
    return np.array([*sizes, *(-x for x in sizes), np.nan], dtype)


def sample(rng, shape, dtype, has_edges):
    kind = np.dtype(dtype).kind
    whole = rng.integers(-3, 4, shape)
    x = (
        whole + 1j * rng.integers(-3, 4, shape)
        if kind == "c"
        else whole > 0
        if kind == "b"
        else whole
    )
    x = np.asarray(x).astype(dtype)
    if not has_edges or kind in "bc":
        return x
    edges = edge_values(dtype) if kind != "f" else np.array([-0.0, np.inf, -np.inf, np.nan], dtype)
    return np.where(rng.random(shape) < 0.06, rng.choice(edges, shape), x)


def is_a(x, kinds):
    return x.dtype.kind in kinds


def tamed(x):
    """Small again, so that the next product is exact too."""
    if is_a(x, "c"):
        return lax.complex(tamed(x.real), tamed(x.imag))
    return jnp.where(jnp.isfinite(x) & (abs(x) > 9), jnp.sign(x) * 2, x) if is_a(x, "f") else x


class RandomBody:
    """It draws its choices from `rng`, and its operands from the values so far."""

    def __init__(self, rng, values, depth):
        self.rng, self.values, self.depth = rng, list(values), depth

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def any(self, kinds="biufc", shape=None, dtype=None, rank=0):
        """A recent value for preference, brought to what is asked for."""
        x = self.values[-1 - min(int(self.rng.geometric(0.35)) - 1, len(self.values) - 1)]
        dtype = np.dtype(dtype or (x.dtype if is_a(x, kinds) else self.dtype(kinds)))
        if is_a(x, "c") and dtype.kind != "c":
            x = x.real - x.imag
        if dtype.kind == "c" and is_a(x, "f"):  # XLA has no one rule for products of such numbers.
            x = jnp.where(jnp.isfinite(x), x, 1)
        x = lax.convert_element_type(x, dtype)
        x = tamed(x)
        if shape is None and x.ndim < rank:
            shape = self.pick([s for s in SHAPES if len(s) >= rank])
        if shape is None or shape == x.shape:
            return x
        size = math.prod(shape)
        return jnp.tile(x.ravel(), -(-size // x.size))[:size].reshape(shape)

    def dtype(self, kinds):
        return self.pick([t for t in DTYPES if np.dtype(t).kind in kinds])

    def like(self, x, shape=None):
        return self.any(shape=x.shape if shape is None else shape, dtype=x.dtype)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def grow(self, steps):
        for _ in range(steps):
            step = self.pick(STEPS + NESTED * (self.depth > 0))
            self.values += [tamed(x) for x in jax.tree.leaves(step(self)) if 0 < x.size <= 200]
        return self

    def inner(self, values, likes):
        """A function's results, of the types `likes`. Its choices are the same at each tracing."""
        body = RandomBody(np.random.default_rng(self.seed), [*self.values, *values], self.depth - 1)
        body.grow(2)
        return [body.like(x) for x in likes]

    def fork(self):
        forked = RandomBody(self.rng, self.values, self.depth)
        forked.seed = self.rng.integers(2**31)
        return forked


UNARY = {
    "biu": [lax.bitwise_not],
    "iu": [lax.population_count, lax.clz],
    "iufc": [lax.neg, lax.square, lambda x: lax.integer_pow(x, 3), lambda x: x**0],
    "if": [lax.abs, lax.sign],
    "f": [lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.stop_gradient],
    "c": [lax.real, lax.imag, lax.conj],
}
BINARY = {
    "biu": [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor],
    "iu": [lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic],
    "iufc": [lax.add, lax.sub, lax.mul, lambda a, b: a * b - a, lambda a, b: b - a * a],
    "biuf": [lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge],
    "biufc": [lax.eq, lax.ne],
    "f": [lambda a, b: jnp.searchsorted(jnp.sort(a.ravel()[:4]), b, method="compare_all")],
}
SMOOTH = {
    "fc": [
        *(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.logistic),
        *(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.tanh),
        *(lax.asinh, lax.atanh, lambda x: lax.acosh(x + 1), jnp.log2, lambda x: x**-2, jnp.abs),
        *(lambda x: x ** (x + 0.5), lambda x: (x + 1) / (x * x + 2), lambda x: x / 3),
    ],
    "f": [
        *(lax.cbrt, lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma),
        *(lambda x: lax.atan2(x, 1 - x), lambda x: lax.rem(x, x.dtype.type(0.3125))),
        lambda x: jnp.polyval(jnp.array([2, -1, 3], x.dtype), x),
    ],
}


def _unary(b):
    kinds = b.pick(list(UNARY))
    return b.pick(UNARY[kinds])(b.any(kinds))


def _binary(b):
    kinds = b.pick(list(BINARY))
    x = b.any(kinds)
    return b.pick(BINARY[kinds])(x, b.like(x, b.pick([x.shape, x.shape, ()])))


def _choices(b):
    x = b.any("iuf")
    which = jnp.clip(b.any(shape=x.shape, dtype="int32"), 0, 2)
    return lax.select_n(which, x, b.like(x), b.like(x)), lax.clamp(b.like(x), x, b.like(x))


def _retype(b):
    x = b.any("iu")
    same = b.pick([t for t in INTEGERS if np.dtype(t).itemsize == x.dtype.itemsize])
    y = b.any("c").real
    return (
        lax.bitcast_convert_type(x, same),
        b.any(dtype=b.dtype("biufc")),
        lax.complex(y, -y),
    )


def _pad(x, fill, config):
    # JAX 0.10 cannot transpose a pad in its fill alone, so the operand depends on the fill too.
    return lax.pad(jnp.where(True, x, fill), fill, config)


def _move(b):
    x = b.any(rank=1)
    axis = b.axis(x)
    starts = [int(b.rng.integers(n)) for n in x.shape]
    padding = [tuple(int(n) for n in b.rng.integers((0, 0, 0), (3, 3, 2))) for _ in x.shape]
    cropping = [(-(n > 2), -(n > 3), 1) for n in x.shape]
    return b.pick(
        [
            lambda: jnp.transpose(x, b.rng.permutation(x.ndim)).reshape(x.shape),
            lambda: jnp.flip(x, axis),
            lambda: lax.slice(x, starts, x.shape, [int(b.rng.integers(1, 3)) for _ in starts]),
            lambda: jnp.concatenate([x, b.like(x)], axis),
            lambda: jnp.stack([x, b.like(x)], axis),
            lambda: jnp.split(x, [starts[axis]], axis),
            lambda: jnp.unstack(x, axis=axis)[:2],
            lambda: _pad(x, b.like(x, ()), b.pick([padding, cropping])),
            lambda: jnp.broadcast_to(
                jnp.expand_dims(x, axis), (2, *x.shape[:axis], 2, *x.shape[axis:])
            ),
            lambda: jnp.squeeze(x[None]),
            lambda: jnp.roll(x, 2, axis),
            lambda: lax.broadcasted_iota(b.dtype("iuf"), x.shape, axis),
        ]
    )()


def _window(b):
    x, dtype = b.any(rank=1), b.dtype("iu")
    starts = [b.any(shape=(), dtype=dtype) for _ in x.shape]
    sizes = tuple(int(b.rng.integers(1, n + 1)) for n in x.shape)
    return lax.dynamic_slice(x, starts, sizes), lax.dynamic_update_slice(
        x, b.like(x, sizes), starts
    )


def _gather(b):
    x, mode = b.any(rank=1), b.pick(["clip", "fill"])
    places, axis = b.any(dtype=b.pick(["int32", "int64", "uint32"])), b.axis(x)
    along = jnp.take_along_axis(x, b.any(shape=x.shape, dtype="int32"), axis, mode="clip")
    fill = {"fill_value": 1} if mode == "fill" else {}
    return jnp.take(x, places.ravel()[:5], axis, mode=mode, **fill), along


def _scatter(b):
    x = b.any("iuf", rank=1)
    count = b.pick([1, 3, 40])
    places, new = b.any(shape=(count,), dtype="int32"), b.like(x, (count, *x.shape[1:]))
    mode = b.pick(["clip", "drop"])
    op = b.pick(["add", "subtract", "min", "max"] + ["multiply"] * is_a(x, "iu"))
    one = x.at[places[0]].set(new[0], mode=mode)
    return getattr(x.at[places], op)(new, mode=mode), one


def _reduce(b):
    kinds, fn = b.pick(
        [
            *(("iufc", lax.reduce_sum), ("iu", lax.reduce_prod)),
            *(("biuf", lax.reduce_max), ("biuf", lax.reduce_min)),
            *(("biu", lax.reduce_and), ("biu", lax.reduce_or), ("biu", lax.reduce_xor)),
        ]
    )
    x = b.any(kinds, rank=1)
    return fn(x, tuple(sorted({b.axis(x), b.axis(x)})))


def _along(b):
    kinds, fn = b.pick(
        [
            *(("biuf", jnp.argmax), ("biuf", jnp.argmin), ("biuf", jnp.sort)),
            *(("iufc", lax.cumsum), ("iu", lax.cumprod), ("iuf", lax.cummax), ("iuf", lax.cummin)),
            ("iuf", lambda x, axis: lax.cumsum(x, axis, reverse=True)),
        ]
    )
    x = b.any(kinds, rank=1)
    return fn(x, b.axis(x))


def _product(b):
    i, j, k = (b.pick([1, 2, 3, 5, 11, 17]) for _ in range(3))
    x = b.any("ifc", shape=(i, j))
    return b.pick(
        [
            lambda: x @ b.like(x, (j, k)),
            lambda: x @ b.like(x, (j,)),
            lambda: b.like(x, (i,)) @ x,
            lambda: jnp.einsum("ij,ikj->ki", x, b.like(x, (i, k, j))),
            lambda: jnp.tensordot(x, b.like(x, (j, i)), ((0, 1), (1, 0))),
        ]
    )()


def _draw(b):
    key = jax.random.fold_in(jax.random.key(b.any(shape=(), dtype="uint32")), 3)
    keys = jax.random.split(key, b.pick([2, 40]))
    chosen = keys[b.any(shape=(), dtype="int32")]
    return jax.random.bits(chosen, b.pick(SHAPES), b.dtype("u")), jax.random.key_data(keys)


def _branch(b):
    arms, likes = [b.fork() for _ in range(b.pick([2, 3]))], [b.any(), b.any()]
    functions = [lambda *xs, arm=arm: arm.inner(xs, likes) for arm in arms]
    return lax.switch(b.any(shape=(), dtype="int32"), [*functions, lambda *xs: list(xs)], *likes)


def _scan(b):
    carry, rows, body = [b.any(), b.any()], b.any(rank=1), b.fork()

    def step(carry, row):
        *after, out = body.inner([row, *carry], [*carry, row])
        return after, out

    return lax.scan(step, carry, rows, reverse=b.pick([False, True]))


def _while(b):
    carry, body = [b.any(), b.any()], b.fork()

    def run(count, carry):
        def step(state):
            return state[0] - 1, body.inner([state[0], *state[1]], carry)

        return lax.while_loop(lambda state: state[0] > 0, step, (count, carry))[1]

    counts = jnp.clip(b.any(shape=(2,), dtype="int32"), 0, 3)
    carry = jax.tree.map(lax.stop_gradient, carry)
    found = b.pick([lambda: run(counts[0], carry), lambda: jax.vmap(run, (0, None))(counts, carry)])
    return found()


def _fill_in(b):
    """A buffer that a loop updates in place, sometimes, while something else still reads it."""
    buffer = b.any("iuf", shape=(12, 3))
    row = b.like(buffer, (3,))

    def step(i, buffer):
        place = i + row[0].astype("int32") % 5
        written = lax.cond(
            place % 3 > 0, lambda x: x.at[place].set(x[i] + row), lambda x: x, buffer
        )
        return tamed(written + buffer[::-1]) if keeps_both else written

    keeps_both = b.pick([False, True])
    return lax.fori_loop(np.int32(0), np.int32(b.pick([3, 20])), step, buffer), buffer


STEPS = [_unary, _binary, _binary, _choices, _retype, _move, _move, _window, _gather, _scatter]
STEPS += [_reduce, _along, _product, _draw]
NESTED = [_branch, _scan, _while, _fill_in]


def random_body(seed, steps=5):
    """A function with exact results and then one rounded result, and its arguments' types."""
    rng = np.random.default_rng(seed)
    dtypes = [rng.choice(FLOATS), rng.choice(DTYPES), "float64"]
    types = [(SHAPES[rng.integers(len(SHAPES))], str(dtype)) for dtype in dtypes]

    def fn(*args):
        b = RandomBody(np.random.default_rng(seed), args, depth=2).grow(steps)
        kinds = b.pick(list(SMOOTH))
        x = b.any(kinds)
        # Away from poles and branch cuts, which have tests of their own.
        x = lax.complex(x.real / 32 + 0.4, x.imag / 32 + 0.3) if is_a(x, "c") else x / 32 + 0.4
        return b.values[len(args) :], b.pick(SMOOTH[kinds])(x)

    return fn, types
