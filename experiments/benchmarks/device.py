"""The races on the device: lanes, branches, gradients and overheads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxplan as jp
from experiments.benchmarks import contenders as c
from experiments.benchmarks import workloads as w
from experiments.benchmarks.timing import Timing, check_agreement, in_turns, race


class Race(NamedTuple):
    workload: str
    timings: dict[str, Timing]
    """jaxplan's first, and then its rivals'."""


def ragged_batches() -> Iterator[Race]:
    for make in (w.van_der_pol, w.logistic, w.contraction, w.escape_time, w.implicit_euler):
        work = make()
        params = (work.outer if isinstance(work, w.Nested) else work).params
        yield Race(make.__name__, race(c.batches(work), params))


def equal_batches() -> Iterator[Race]:
    for make in (w.same_clock, w.same_oscillator, w.same_contraction, w.same_escape):
        it = make()
        yield Race(make.__name__, race(c.batches(it), it.params))


def batched_branches() -> Iterator[Race]:
    for name in ("even", "skewed"):
        arms, *args = w.experts(skewed=name == "skewed")
        functions = c.branches(arms) | {"one arm": lambda _, x, arm=arms[0]: jax.vmap(arm)(x)}
        # Products of float32 round differently by row and by block, and more so on a GPU.
        yield Race(
            f"experts, {name}", race(functions, *args, tolerance=1e-3, unchecked={"one arm"})
        )


_GRADIENTS = (w.predator_prey, w.neural_ode, w.reaction_diffusion, w.pointwise_growth)


def loop_gradients() -> Iterator[Race]:
    for make in _GRADIENTS:
        it = make()
        functions = {"jaxplan": c.gradient(c.ours(it)), "Equinox": c.gradient(c.by_equinox(it))}
        yield Race(make.__name__, race(functions, it.params))


def batch_gradients() -> Iterator[Race]:
    for make, lanes in ((w.van_der_pol, 1024), (w.logistic, 64), (w.contraction, 64)):
        it = make()
        state = 1 if make is w.van_der_pol else 0
        functions = {
            name: jax.vmap(jax.grad(lambda p, solve=solve, state=state: solve(p)[state].sum()))
            for name, solve in (("jaxplan", c.ours(it)), ("vmap of Equinox", c.by_equinox(it)))
        }
        params = it.params[:lanes]
        expected = jax.vmap(jax.jacfwd(lambda p, it=it, i=state: c.by_hand(it)(p)[i].sum()))(params)
        found = {name: jax.jit(fn)(params) for name, fn in functions.items()}
        # Equinox runs finished lanes on, which can make their gradients NaN.
        broken = jnp.isnan(found["vmap of Equinox"])
        found["vmap of Equinox"] = jnp.where(broken, expected, found["vmap of Equinox"])
        check_agreement({"forward mode": expected} | found, 1e-6)
        note = f" (Equinox gives NaN in {broken.sum()})" if broken.any() else ""
        timings = race(functions, params, unchecked={"vmap of Equinox"})
        yield Race(f"{make.__name__}, {lanes} lanes{note}", timings)


def huge_caps() -> Iterator[Race]:
    for make in _GRADIENTS:
        it = make()
        caps = {"jaxplan": 1_000_000, "cap of 2,000": 2000}
        functions = {name: c.gradient(c.ours(it, cap)) for name, cap in caps.items()}
        yield Race(make.__name__, race(functions, it.params))


def single_loops() -> Iterator[Race]:
    singles = {make.__name__: make() for make in _GRADIENTS}
    singles["escape_time"] = w.escape_time()._replace(params=jnp.asarray(0.25 + 1e-9))
    for name, it in singles.items():
        functions = {"jaxplan": c.ours(it, cap=1_000_000), "while_loop": c.by_hand(it)}
        yield Race(name, race(functions, it.params))


def small_calls() -> Iterator[Race]:
    g = jp.Graph()
    g.output(z=g.call(jnp.sin, g.input("x")) * g.input("y") + 1)
    program, jitted = jp.compile(g), jax.jit(lambda x, y: {"z": jnp.sin(x) * y + 1})
    x = jnp.ones(3)
    for name, y in (("two arrays", x), ("an array and a Python float", 2.0)):
        calls = {"jaxplan": lambda y=y: program(x=x, y=y), "jax.jit": lambda y=y: jitted(x, y)}
        yield Race(name, _called(calls, repeats=1000))


def weak_spots() -> Iterator[Race]:
    """Where hand-written JAX is known to win."""
    it = w.square_roots()
    functions = {"jaxplan": jax.vmap(c.ours(it)), "by hand": jax.vmap(c.by_hand(it))}
    yield Race("vmap of a tiny loop of a few passes", race(functions, it.params))

    it = w.neural_ode()
    solvers = {"jaxplan": c.ours(it), "by hand": c.by_hand(it)}
    functions = {name: lambda p, f=f: jax.jvp(f, (p,), (p,)) for name, f in solvers.items()}
    yield Race("jax.jvp of neural_ode", race(functions, it.params))

    def halve(x: Any, a: Any) -> Any:
        return (x + a / x) / 2

    g = jp.Graph()
    a = g.input("a")
    g.output(x=g.loop(lambda x: halve(x, a), a, max_iterations=20_000).carry)
    program, values = jp.compile(g), jnp.linspace(1, 2, 64)
    jitted = jax.jit(lambda a: jax.lax.fori_loop(0, 20_000, lambda _, x: halve(x, a), a))
    calls = {"jaxplan": lambda: program(a=values)["x"], "by hand": lambda: jitted(values)}
    yield Race("dividing a ref by a literal", _called(calls, repeats=1))


def _called(calls: dict[str, Callable[..., Any]], repeats: int) -> dict[str, Timing]:
    """The warm times of calls that are made from Python, under no `jit`."""
    check_agreement({name: call() for name, call in calls.items()}, 1e-12)
    return {name: Timing(seconds, 0, 0) for name, seconds in in_turns(calls, repeats).items()}


CASES: dict[str, Callable[[], Iterator[Race]]] = {
    case.__name__: case
    for case in (
        ragged_batches,
        equal_batches,
        batched_branches,
        loop_gradients,
        batch_gradients,
        huge_caps,
        single_loops,
        small_calls,
        weak_spots,
    )
}
