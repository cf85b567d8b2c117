"""Accelerated and plain functions agree, under transformations in any order."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from tests.support.backends import WAYS, running_as
from tests.support.random_functions import KINDS, random_function

pytestmark = pytest.mark.usefixtures("x64")
EXAMPLES = int(os.environ.get("JAXPLAN_EXAMPLES", "8"))
OFFSETS = np.array([-0.9, 0.0, 0.23, 0.41, 0.97])


def transformed(fn, name, has_reverse_mode=True):
    """Each of these takes a function from a number to a number, and gives one."""
    match name:
        case "vmap":
            return lambda p: jax.vmap(fn)(p + OFFSETS) @ jnp.arange(1.0, 6)
        case "grad" if has_reverse_mode:
            return jax.grad(fn)
        case "grad" | "jvp":
            return lambda p: jax.jvp(fn, (p,), (jnp.ones(()),))[1]
    return {"jit": jax.jit, "accelerate": jp.accelerate}[name](fn)


def check(seed, way, order):
    # JAX has no forward mode through a custom_vjp, and no reverse mode through a while loop.
    # Neither have we, where a rule runs that loop on tangents.
    derivatives = [name for name in order if name in ("grad", "jvp")]
    if not derivatives:
        left_out = ()
    elif derivatives == ["grad"] and seed % 3 == 0:
        left_out = ("while", "joint")
    else:
        left_out = ("vjp", "joint" if seed % 3 == 1 else "while")
    inner, used = random_function(seed, kinds=[kind for kind in KINDS if kind not in left_out])

    def plain(p):
        return inner(jnp.array([0.3, -0.8]), p) @ jnp.array([1.0, -2.0])

    fast = jp.accelerate(plain)
    for name in order:
        fast = transformed(fast, name)
        plain = plain if name == "accelerate" else transformed(plain, name, "while" not in used)
    expected = jax.jit(plain)(0.3)
    with running_as(way):
        np.testing.assert_allclose(jax.jit(fast)(0.3), expected, rtol=1e-9, atol=1e-11)


NAMES = ["jit", "vmap", "grad", "jvp", "accelerate"]
ORDERS = st.permutations(NAMES).map(lambda names: names[:3])


@settings(max_examples=EXAMPLES)
@given(st.integers(0, 10**6), st.sampled_from(WAYS), ORDERS)
def test_random_functions_agree_with_plain_jax(seed, way, order):
    check(seed, way, order)
