"""Large graphs take work in proportion to their size. Work is counted in Python calls."""

import sys
import traceback

import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp


def chain(g, x, size):
    for i in range(size // 2):
        x = x[:] * float(i)
    return x


def fan(g, x, size):
    return [x * float(i) for i in range(size)]


def calls(shape, size):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        g = jp.Graph()
        g.output(y=shape(g, g.input("x"), size))
        loaded = jp.Graph.from_json(g.to_json())
        assert jp.compile(loaded).plan.node_count() == size
        jp.relativize(loaded, {"x": np.ones(2)})
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("shape", [chain, fan])
def test_building_writing_planning_and_keying_are_linear(shape):
    calls(shape, 2)
    assert calls(shape, 1200) < 4.2 * calls(shape, 300)


def test_a_failure_and_a_profile_name_the_node():
    g = jp.Graph()
    x = g.input("x")
    g.output(
        y=g.map(lambda row: g.stream(row, [jnp.linalg.inv], 2, id="flow").output, x, id="rows")
    )
    program = jp.compile(g)
    with pytest.raises(jp.KernelExecutionFailed) as caught:
        program(x=np.ones((1, 4, 3)))
    assert "node 'inv' failed" in "".join(traceback.format_exception(caught.value))
    text = program.lower(x=np.ones((1, 2, 2))).as_text(debug_info=True)
    assert all(id in text for id in ("rows", "flow", "inv/"))
