"""Random nested graphs, as a Hypothesis strategy for their recipes.

Every construct maps a vector `x` to a vector. `p` is a shared parameter, and the integer `k` makes
pass counts and arms differ between lanes.
"""

import jax
import jax.numpy as jnp
from hypothesis import strategies as st

import jaxplan as jp

KERNELS = (
    lambda x, p: jnp.sin(x * p) + 0.3 * x[::-1],
    lambda x, p: jnp.tanh(x + p) * 0.9,
    lambda x, p: x / (1 + jnp.sum(x * x)) + 0.2 * p,
)


def recipes(depth=3):
    small = st.integers(0, 2)
    leaf = st.tuples(st.sampled_from(["call", "call", "operators", "noise"]), small)
    if depth == 0:
        return leaf
    inner = st.deferred(lambda: recipes(depth - 1))
    with_body = ["count", "shrink", "rows", "map", "grad", "jacobian"]
    return st.one_of(
        st.tuples(st.sampled_from(with_body), small, inner),
        st.tuples(st.sampled_from(["count", "shrink", "rows"]), small, inner),
        st.tuples(st.sampled_from(["branch", "chain"]), small, inner, leaf),
    )


def build(recipe, wrap=lambda kernel: kernel):
    """The graph of a recipe. `wrap` is applied to each kernel that is not being differentiated."""
    g = jp.Graph("random")
    x, p, k = g.input("x", shape=(2,)), g.input("p", shape=(2,)), g.input("k", shape=())

    def add(recipe, x, k, wrap):
        kind, n, *parts = recipe

        def part(x, k, which=0, wrap=wrap):
            return add(parts[which], x, k, wrap)

        def pure(x):
            return part(x, k, wrap=lambda kernel: kernel)

        match kind:
            case "call":
                return g.call(wrap(KERNELS[n]), x, p)
            case "operators":
                return (x * 0.5 - p[n % 2]) / (2 + x[0:1] ** 2)
            case "noise":
                return x * (1 + 0.1 * g.call(jax.random.normal, g.key(), (2,)))
            case "chain":
                return part(part(x, k), k + n, 1)
            case "branch":
                arms = {"a": lambda x: part(x, k), "b": lambda x: part(x, k, 1)}
                if n:
                    arms["default"] = lambda x: -x
                return g.branch(k % (n + 2), arms, x)
            case "count":

                def count(carry):
                    x, i = carry
                    x = part(x, k + i)
                    return jp.Next((x, i + 1), until=i >= (k + n) % 4, record=x)

                loop = g.loop(count, (x, 0), 3 + 20 * n, record_every=1 + n % 2, on_cap="ignore")
                return loop.carry[0] + 0.1 * loop.history.sum(0)
            case "shrink":

                def shrink(carry):
                    x, size = part(carry["x"], k), carry["size"] * 0.5
                    return jp.Next({"x": x, "size": size}, until=size < 0.3)

                start = {"x": x, "size": 0.4 + abs(x[0]) + k % 3}
                return g.loop(shrink, start, max_iterations=10 ** (n + 1)).carry["x"]
            case "rows":

                def scan(x, row):
                    return jp.Next(part(x, k) + row[0], until=row[1] > k % 3 if n else None)

                rows = (g.call(jnp.outer, jnp.array([0.1, -0.2, 0.3]), x * p), jnp.arange(3))
                return g.loop(scan, x, over=rows, on_cap="ignore").carry
            case "map":
                rows = (jnp.array([0.5, -1.0, 0.8]), jnp.arange(3))
                return g.map(lambda row: part(x * row[0], k + row[1]), rows).mean(0)
            case "grad":
                value, slope = g.value_and_grad(lambda x: (pure(x) ** 2).sum(), x)
                return g.call(jnp.tanh, slope + value)
            case "jacobian":
                return g.call(jnp.tanh, g.jacobian(pure, x, ("forward", "reverse")[n % 2]) @ p)

    g.output(y=add(recipe, x, k, wrap))
    return g
