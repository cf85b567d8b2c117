"""Find a slow simulator's best setting in few calls, with a Gaussian process choosing each one.

One step runs the campaign. Children fit a model for each length scale; the best of them picks the
next setting. At the end a person approves the model, and the step hands off to a refinement.
"""

import subprocess
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.scipy.stats import multivariate_normal
from jax.tree_util import Partial
from jax.typing import ArrayLike

import jaxplan as jp
from jaxplan_kernels import minimize

SIMULATOR = str(Path(__file__).with_name("simulator.py"))
LENGTHS = (0.05, 0.1, 0.2, 0.4)
GRID = np.linspace(0, 1, 101)


def simulate(setting: float, seconds: float, log: str | None) -> float:
    """An effect's id is the same after a crash, so a real service could deduplicate by it."""
    arguments = [float(setting), seconds, jp.effect_id(), *([log] if log else [])]
    command = [sys.executable, SIMULATOR, *map(str, arguments)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def covariance(a: Array, b: Array, length: ArrayLike) -> Array:
    return jnp.exp(-((jnp.subtract.outer(a, b) / length) ** 2) / 2)


def gram(data: dict[str, Array], length: ArrayLike) -> Array:
    """Rows that are not yet measured are independent of the rest, so that shapes never change."""
    known = data["known"]
    return jnp.outer(known, known) * covariance(data["x"], data["x"], length) + jnp.diag(
        jnp.where(known, 1e-8, 1)
    )


def predict(data: dict[str, Array], length: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
    """The mean and the deviation of the yield at `x`."""
    cross = covariance(data["x"], jnp.atleast_1d(x), length) * data["known"][:, None]
    weights = cho_solve((jnp.linalg.cholesky(gram(data, length)), True), cross)
    return data["y"] @ weights, jnp.sqrt(jnp.maximum(1 - jnp.sum(cross * weights, axis=0), 0))


def assess(data: dict[str, Array], length: Array) -> dict[str, ArrayLike]:
    mean, deviation = predict(data, length, GRID)
    return {
        "length": length,
        "evidence": multivariate_normal.logpdf(data["y"], 0 * data["y"], gram(data, length)),
        "probe": jnp.asarray(GRID)[jnp.argmax(mean + 2 * deviation)],
        "peak": jnp.asarray(GRID)[jnp.argmax(mean)],
    }


def shortfall(data: dict[str, Array], length: Array, x: Array) -> Array:
    return -predict(data, length, x)[0][0]


def surrogate() -> jp.Graph:
    g = jp.Graph("surrogate")
    g.output(model=g.call(assess, g.input("data"), g.input("length", shape=())))
    return g


def campaign(
    child: jp.Graph, budget: int, seconds: float, log: str | None
) -> Generator[Any, Any, jp.Goto]:
    settings = [0.0, 0.5, 1.0]
    yields = list((yield [jp.Effect(simulate, x, seconds, log) for x in settings]))
    while True:
        columns = {"x": settings, "y": yields, "known": [1.0] * len(yields)}
        data = {name: np.pad(rows, (0, budget - len(rows))) for name, rows in columns.items()}
        fits = yield jp.Spawn([jp.Child(child, data=data, length=length) for length in LENGTHS])
        model = max((fit["model"] for fit in fits), key=lambda model: model["evidence"])
        if len(yields) == budget or float(model["probe"]) in settings:
            break
        settings.append(float(model["probe"]))
        yields.append((yield jp.Effect(simulate, settings[-1], seconds, log).options(retries=2)))

    news = f"After {len(yields)} runs, the peak is near {model['peak']:.2f}."
    approved = None
    while approved not in (True, False):
        approved = yield jp.Suspend(f"{news} Refine it? Answer true or false.")
    return jp.Goto("refine" if approved else "keep", (data, model))


def build(budget: int = 12, seconds: float = 0.5, log: str | None = None) -> jp.Graph:
    """`budget` caps the simulator's runs, each of which takes `seconds` and is noted in `log`."""
    if budget < 3:
        raise ValueError(f"budget is {budget}, but the first design alone takes 3 runs")
    g = jp.Graph("active_learning")

    def refine(found: jp.Ref) -> dict[str, jp.Ref]:
        data, model = found.unpack(2)
        loss = Partial(shortfall, data, model["length"])
        peak = minimize(g, loss, model["peak"], optax.lbfgs(), gtol=1e-6)
        return {"setting": peak.x, "yield": -peak.loss, "runs": g.call(jnp.sum, data["known"])}

    def keep(found: jp.Ref) -> dict[str, jp.Ref]:
        """The best setting that was really run."""
        data = found[0]
        best = g.call(jnp.argmax, data["y"])
        return {
            "setting": data["x"][best],
            "yield": data["y"][best],
            "runs": g.call(jnp.sum, data["known"]),
        }

    best = g.step(
        campaign, surrogate(), budget, seconds, log, handoffs={"refine": refine, "keep": keep}
    )
    g.output(best=best)
    return g
