"""The races on the device: lanes, branches, gradients and overheads."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxplan as jp
from experiments.benchmarks import contenders as c
from experiments.benchmarks import libraries
from experiments.benchmarks import workloads as w
from experiments.benchmarks.process import first_use_seconds
from experiments.benchmarks.timing import (
    Race,
    agreeing,
    called,
    race,
)

_LAST_BITS = 100
"""Rounding in every pass may do this many times what a parameter's last bit does."""


def _batch(name: str, work: w.Iteration | w.Nested | w.Filter, **outsiders: Any) -> Race:
    it = work.outer if isinstance(work, w.Nested) else work
    return race(
        name,
        c.batches(work),
        it.params,
        check=agreeing(it.tolerance, it.checked),
        outsiders=outsiders,
    )


def small_ensembles() -> Iterator[Race]:
    from experiments.benchmarks.scalar import by_numba  # No other case needs Numba.

    for make in (*w.SMALL, *w.OTHER_SHAPES):
        name, work = make.__name__, make()
        yield _batch(name, work, **by_numba(name, work))


def small_gradients() -> Iterator[Race]:
    """The rivals are `vmap` and `lax.map` of the gradient of Equinox's checkpointed loop."""
    for make in (*w.SMALL, w.newton):
        it = make()
        functions = c.over_lanes(c.gradient(c.ours(it)), c.gradient(c.by_equinox(it)))
        yield _gradients(make.__name__, functions, c.total(c.by_hand(it)), it, "vmap")


def _gradients(
    name: str, functions: dict[str, c.Function], loss: c.Function, it: w.Iteration, masked: str
) -> Race:
    """A race in which each lane's gradient is checked against forward mode.

    In a stiff lane, a parameter's last bit can move the gradient by a hundredth, so each lane is
    allowed a multiple of its own such change. The rival `masked` runs finished lanes on, which
    can make their gradients NaN.
    """
    forward = jax.jit(jax.vmap(jax.jacfwd(loss)))
    expected = forward(it.params)
    up, down = (abs(forward(jnp.nextafter(it.params, end)) - expected) for end in (inf, -inf))
    allowed = it.tolerance * jnp.maximum(1, abs(expected)) + _LAST_BITS * jnp.maximum(up, down)
    notes = []

    def check(results: dict[str, Any]) -> None:
        for contender, [found] in results.items():
            if contender == masked and (broken := jnp.isnan(found)).any():
                notes.append(f" (Equinox gives NaN in {broken.sum()})")
                found = jnp.where(broken, expected, found)
            np.testing.assert_array_less(abs(found - expected), allowed, err_msg=contender)

    result = race(name, functions, it.params, check=check)
    return result._replace(workload="".join([name, *notes]))


def ragged_batches() -> Iterator[Race]:
    for make in (w.van_der_pol, w.logistic, w.contraction, w.escape_time, w.implicit_euler):
        yield _batch(make.__name__, make())


def equal_batches() -> Iterator[Race]:
    for make in (w.same_clock, w.same_oscillator, w.same_contraction, w.same_escape):
        yield _batch(make.__name__, make())


def batched_branches() -> Iterator[Race]:
    for name in ("even", "skewed"):
        arms, *args = w.experts(skewed=name == "skewed")
        functions = c.branches(arms) | {"one arm": lambda _, x, arm=arms[0]: jax.vmap(arm)(x)}
        # Products of float32 round differently by row and by block, and more so on a GPU.
        yield race(f"experts, {name}", functions, *args, check=agreeing(1e-3, but={"one arm"}))


_GRADIENTS = (w.predator_prey, w.neural_ode, w.reaction_diffusion, w.pointwise_growth)


def loop_gradients() -> Iterator[Race]:
    for make in (*_GRADIENTS, w.kuramoto):
        it = make()
        functions = {"jaxplan": c.gradient(c.ours(it)), "Equinox": c.gradient(c.by_equinox(it))}
        yield race(make.__name__, functions, it.params)


def batch_gradients() -> Iterator[Race]:
    for make, lanes in ((w.van_der_pol, 1024), (w.logistic, 64), (w.contraction, 64)):
        it = make()
        state = 1 if make is w.van_der_pol else 0
        functions = {
            name: jax.vmap(c.gradient(solve, state))
            for name, solve in (("jaxplan", c.ours(it)), ("vmap of Equinox", c.by_equinox(it)))
        }
        loss, it = c.total(c.by_hand(it), state), it._replace(params=it.params[:lanes])
        yield _gradients(f"{make.__name__}, {lanes} lanes", functions, loss, it, "vmap of Equinox")


def huge_caps() -> Iterator[Race]:
    for make in _GRADIENTS:
        it = make()
        caps = {"jaxplan": 1_000_000, "cap of 2,000": 2000}
        functions = {name: c.gradient(c.ours(it, cap)) for name, cap in caps.items()}
        yield race(make.__name__, functions, it.params)


def single_loops() -> Iterator[Race]:
    singles = {make.__name__: make() for make in _GRADIENTS}
    slowest = jnp.asarray(0.25 + 1e-9)
    singles["escape_time"] = w.escape_time()._replace(params=slowest)
    for name, it in singles.items():
        functions = {"jaxplan": c.ours(it, cap=1_000_000), "while_loop": c.by_hand(it)}
        yield race(name, functions, it.params, check=agreeing(it.tolerance))


def small_calls() -> Iterator[Race]:
    g = jp.Graph()
    g.output(z=g.call(jnp.sin, g.input("x")) * g.input("y") + 1)
    program, jitted = jp.compile(g), jax.jit(lambda x, y: {"z": jnp.sin(x) * y + 1})
    x = jnp.ones(3)
    for name, y in (("two arrays", x), ("an array and a Python float", 2.0)):
        calls = {"jaxplan": lambda y=y: program(x=x, y=y), "jax.jit": lambda y=y: jitted(x, y)}
        yield called(name, calls, repeats=1000)

    # Races call what `compile()` gives, which JAX dispatches slowly if it might call back.
    it = w.predator_prey()
    solvers = {"jaxplan": jax.jit(c.ours(it)), "jax.jit": jax.jit(c.by_hand(it))}
    calls = {name: lambda solve=solve: solve(it.params) for name, solve in solvers.items()}
    yield called("predator_prey, inside jax.jit", calls, repeats=100)


def weak_spots() -> Iterator[Race]:
    """Where hand-written JAX is known to win."""
    it = w.square_roots()
    functions = {"jaxplan": jax.vmap(c.ours(it)), "by hand": jax.vmap(c.by_hand(it))}
    yield race("vmap of a tiny loop of a few passes", functions, it.params)

    it = w.neural_ode()
    solvers = {"jaxplan": c.ours(it), "by hand": c.by_hand(it)}
    functions = {name: lambda p, f=f: jax.jvp(f, (p,), (p,)) for name, f in solvers.items()}
    yield race("jax.jvp of neural_ode", functions, it.params)

    def halve(x: Any, a: Any) -> Any:
        return (x + a / x) / 2

    g = jp.Graph()
    a = g.input("a")
    g.output(x=g.loop(lambda x: halve(x, a), a, max_iterations=20_000).carry)
    program, values = jp.compile(g), jnp.linspace(1, 2, 64)
    jitted = jax.jit(lambda a: jax.lax.fori_loop(0, 20_000, lambda _, x: halve(x, a), a))
    calls = {"jaxplan": lambda: program(a=values)["x"], "by hand": lambda: jitted(values)}
    yield called("dividing a ref by a literal", calls, repeats=1)


CASES: dict[str, Callable[[], Iterator[Race]]] = {
    case.__name__: case
    for case in (
        small_ensembles,
        small_gradients,
        ragged_batches,
        equal_batches,
        batched_branches,
        loop_gradients,
        batch_gradients,
        huge_caps,
        single_loops,
        small_calls,
        weak_spots,
        libraries.libraries,
        libraries.library_gradients,
        libraries.accelerate_overheads,
    )
}


def run_case(name: str) -> list[Race]:
    first_use_seconds()  # Or the first workload's compile time would include it.
    return list(CASES[name]())
