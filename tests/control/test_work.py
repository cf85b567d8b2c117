"""One slow lane must not multiply the work. It is counted in ways that no policy can see."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import jaxplan as jp
from jaxplan.control.native import arrays, cpu
from jaxplan.control.native.drivers import refill
from jaxplan.control.native.ir import values
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.rules import RULES
from tests.support import compiled

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU has other layouts")

COUNTS = np.int32([2000] + [1] * 7999)
IN_STEP = COUNTS.max() * len(COUNTS)
"""The passes that `vmap` of a `while_loop` would compute."""

counted_p = Primitive("counted")
counted_p.def_abstract_eval(lambda x: x)
batching.primitive_batchers[counted_p] = lambda xs, axes: (counted_p.bind(*xs), axes[0])


def count_down(g, n):
    def body(carry):
        return jp.Next((carry[0] - 1, g.call(counted_p.bind, carry[0])), until=carry[0] <= 1)

    loop = g.loop(body, (n, n))
    return loop.iterations, loop.carry[1]


def test_in_xla_finished_lanes_make_way(in_xla):
    work = []

    def count(n):
        return jax.pure_callback(lambda n: work.append(n.size) or n, n, n)

    mlir.register_lowering(counted_p, mlir.lower_fun(count, multiple_results=False))
    passes, _ = jax.block_until_ready(jax.vmap(compiled(count_down, "n"))(COUNTS))
    assert passes.tolist() == COUNTS.tolist()
    assert COUNTS.sum() <= sum(work) < IN_STEP / 50


def test_in_a_kernel_finished_lanes_make_way():
    counter, run = [], refill.run

    def with_counter(*args):
        counter[:] = [Variable(values.constant(0, np.int32))]
        run(*args)

    def count(site, _):
        counter[0].set(counter[0].get() + values.current().width)
        return arrays.scalar(counter[0].get(), site.dtype)

    # Slow lanes are everywhere, so taking a block of lanes at a time would not do.
    counts = np.int32([200, 1, 1, 1, 1, 1, 1, 1] * 1000)
    with (
        jp.backend("native"),
        mock.patch.dict(RULES, counted=count),
        mock.patch.object(refill, "run", with_counter),
        mock.patch.object(cpu, "cores", return_value=1),
    ):
        passes, work_so_far = jax.vmap(compiled(count_down, "n"))(counts)
    assert passes.tolist() == counts.tolist()
    assert counts.sum() <= work_so_far.max() < 1.1 * counts.sum()
