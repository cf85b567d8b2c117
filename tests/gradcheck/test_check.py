import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxplan as jp
from jaxplan.gradcheck import observe


def sine_with_rule(slope):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda x, t: (sine(x[0]), slope(x[0]) * t[0]))
    return sine


off = sine_with_rule(lambda x: 1.001 * jnp.cos(x))
off_in_reverse = jax.custom_vjp(lambda x: jnp.sin(x))
off_in_reverse.defvjp(lambda x: (jnp.sin(x), x), lambda x, c: (1.001 * jnp.cos(x) * c,))
values = np.random.default_rng(0).uniform(0.5, 1, 2000)


def graph(build, *names):
    g = jp.Graph()
    g.output(y=build(g, *map(g.input, names)))
    return g


def check(build, wrt=None, **inputs):
    return jp.check_gradients(graph(build, *inputs), inputs, wrt)


def outcome(report):
    return report.verdict, report.node


def kernel(fn):
    return lambda g, *args: g.call(fn, *args, id="k")


KERNELS = {
    "pass": {
        "float32 beside a large constant": (lambda x: 10000 + x**2, np.float32(1)),
        "complex": (lambda z: (jnp.exp(z), abs(z)), np.complex64(1 + 2j)),
        "saturated": (lambda x: jnp.log(1 + jnp.exp(x)), -50.0),
        "near a kink": (jnp.abs, 1e-7),
    },
    "fail": {
        "a small output": (lambda x: jnp.append(1e9 * x * values, 1e-9 * off_in_reverse(x)), 1.0),
        "a small input": (lambda x: 1e6 * x[1:].sum() + off(x[0]), values),
        "one entry of many": (lambda x: x[1:].sum() + off(x[0]), values),
        "NaN from where": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), -1.0),
        "a stopped factor": (lambda x: x * lax.stop_gradient(x), 1.0),
        "a stopped result": (lax.stop_gradient, 1.0),
    },
    "inconclusive": {
        "a kink whose rule is the mean slope": (lambda x: jnp.maximum(x, 1), 1.0),
        "a kink whose rule is NaN": (jnp.linalg.norm, np.zeros(3)),
        "a kink in a spread": (jnp.std, np.ones(3)),
        "a jump": (jnp.floor, 1.0),
        "float32": (lambda x: jnp.sin(x.astype("float32")).astype(x.dtype), 0.7),
        "no float64 form": (lambda x: lax.add(x, np.float32(1)), np.float32(1)),
        "a NaN value": (jnp.log, -1.0),
        "a NaN input": (jnp.log, np.nan),
        "a slope lost in rounding": (lambda x: 1e12 + off(x), 1.0),
    },
}


@pytest.mark.parametrize(
    ("verdict", "case"), [(verdict, case) for verdict in KERNELS for case in KERNELS[verdict]]
)
def test_a_kernel_gets_its_verdict(verdict, case):
    fn, x = KERNELS[verdict][case]
    assert outcome(check(kernel(fn), x=x)) == (verdict, None if verdict == "pass" else "k")


def wrong(g, x, rule=off):
    return g.call(rule, g.call("tanh", x), id="wrong")


PLACES = {
    "before another, beside a large term": lambda g, x: 1000 * x + g.call(off, wrong(g, x)),
    "loop": lambda g, x: g.loop(lambda v: wrong(g, v, off_in_reverse), x, 3).carry,
    "arm": lambda g, x: g.branch(
        x > 0, {"false": lambda v: g.call(off, v), "true": lambda v: wrong(g, v)}, x
    ),
    "map": lambda g, x: g.map(lambda row: wrong(g, row * x), np.ones(2)),
    "stream": lambda g, x: g.stream(x * np.ones(2), [jp.kernel("wrong")(off)], 1).output,
    "gradient only": lambda g, x: g.value_and_grad(lambda v: wrong(g, v), x)[1],
    "second derivative": lambda g, x: g.jacobian(
        lambda v: wrong(g, v, sine_with_rule(lambda x: lax.stop_gradient(jnp.cos(x)))), x
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_first_wrong_node_is_named(place):
    assert outcome(check(PLACES[place], x=1.0)) == ("fail", "wrong")


def test_a_nan_that_a_later_node_masks_is_traced_to_its_source():
    report = check(lambda g, x: g.call("where", x > 0, g.call("sqrt", x), x), x=-1.0)
    assert outcome(report) == ("fail", "sqrt")


def test_the_report_gives_the_error_and_the_missing_mode():
    report = check(kernel(off_in_reverse), x=0.0)
    assert report.errors == {"reverse": pytest.approx(1e-3, rel=1e-2)}
    assert "fail at node 'k'" in str(report)
    assert "reverse mode gives 1.001 and differences give 1." in str(report)
    assert "forward mode: not checked" in str(report)


def test_an_uncapped_loop_is_checked_except_where_its_count_changes():
    def build(g, x):
        return g.loop(lambda v: jp.Next(v * v, until=v >= 4), x).carry

    report = check(build, x=2.1)
    assert (report.verdict, list(report.errors)) == ("pass", ["forward", "reverse"])
    assert outcome(check(build, x=2.0)) == ("inconclusive", "loop")


def test_a_change_of_arm_is_inconclusive_even_where_the_arms_join_smoothly():
    report = check(
        lambda g, x: g.branch(x > 0, {"true": lambda v: v, "false": lambda v: v}, x), x=0.0
    )
    assert outcome(report) == ("inconclusive", "branch")


def test_an_implicit_gradient_passes_once_its_loop_converges():
    def build(g, p, tol):
        def body(x):
            return jp.Next(x / 2 + p, until=abs(x / 2 - p) < tol)

        return g.loop(body, 0.0, 99, gradient="implicit", id="loop").carry

    assert check(build, "p", p=1.0, tol=1e-12).verdict == "pass"
    assert outcome(check(build, "p", p=1.0, tol=0.1)) == ("inconclusive", "loop")


def test_an_implicit_loop_passes_by_its_start_only_if_the_start_is_forgotten():
    def build(g, x0, p, tol):
        def body(x):
            return jp.Next(x / 2 + p, until=abs(x / 2 - p) < tol)

        return g.loop(body, x0, 99, gradient="implicit", id="loop").carry

    assert check(build, ["x0", "p"], x0=1.0, p=1.0, tol=1e-10).verdict == "pass"
    assert outcome(check(build, ["x0", "p"], x0=1.0, p=1.0, tol=1e-6)) == ("inconclusive", "loop")


def descend(g, x, passes):
    def body(v):
        return v - 1e-3 * g.value_and_grad(lambda u: g.call("sin", u), v)[1]

    return g.loop(body, x, passes).carry


def test_a_long_loop_that_agrees_is_watched_only_for_its_first_passes(monkeypatch):
    calls, original = [], observe.split
    monkeypatch.setattr(observe, "split", lambda *args: calls.append(args) or original(*args))
    monkeypatch.setattr(observe, "FEW_CALLS", 5)

    def build(g, x):
        return descend(g, g.branch(x > 0, {"true": lambda v: v, "false": lambda v: -v}, x), 1000)

    assert check(build, x=1.0).verdict == "pass"
    assert 5 <= len(calls) < 50


def test_a_wrong_gradient_after_a_long_loop_is_still_found(monkeypatch):
    monkeypatch.setattr(observe, "FEW_CALLS", 5)
    report = check(lambda g, x: PLACES["gradient only"](g, descend(g, x, 20)), x=1.0)
    assert outcome(report) == ("fail", "wrong")


def sweep_past(rule):
    """Sums the slope of `rule` at 1.01, 1.02, ... 3."""

    def build(g, x):
        def body(carry):
            v = carry[0] + 0.01
            return v, carry[1] + g.value_and_grad(lambda u: g.call(rule, u, id="late"), v)[1]

        return g.loop(body, (x, 0.0), 200).carry[1]

    return build


def test_a_rule_that_is_wrong_on_one_late_pass_is_found():
    rule = sine_with_rule(lambda x: jnp.where(abs(x - 2.5) < 0.005, 1.001, 1) * jnp.cos(x))
    assert outcome(check(sweep_past(rule), x=1.0)) == ("fail", "late")


def test_a_stop_gradient_beside_a_wrong_rule_does_not_excuse_it():
    def shifted(rule):
        def fn(x):
            shift = lax.stop_gradient(x)
            return rule(x) - shift + shift

        return lambda g, x: g.value_and_grad(lambda v: g.call(fn, v, id="k"), x)[1]

    assert outcome(check(shifted(off), x=1.0)) == ("inconclusive", "k")
    assert check(shifted(sine_with_rule(jnp.cos)), x=1.0).verdict == "pass"


def test_a_rule_whose_calls_were_not_all_watched_does_not_pass(monkeypatch):
    monkeypatch.setattr(observe, "MAX_CALLS", 8)
    assert outcome(check(sweep_past(sine_with_rule(jnp.cos)), x=1.0)) == ("inconclusive", "late")


def test_a_kernel_without_a_gradient_matters_only_if_it_varies():
    def times(fn):
        return lambda g, x: x * g.call(jp.kernel("k", differentiable=False)(fn), x)

    assert check(times(jnp.sign), x=1.0).verdict == "pass"
    assert outcome(check(times(jnp.cos), x=1.0)) == ("inconclusive", "k")


def test_chaos_is_inconclusive():
    report = check(lambda g, x: g.loop(lambda v: 3.9 * v * (1 - v), x, 200).carry, x=0.3)
    assert report.verdict == "inconclusive"


def test_a_stopped_step_size_is_forgiven_only_while_its_effect_is_small():
    def step(x):
        return jnp.sin(x), lax.stop_gradient(x)

    def build(g, x, share):
        y, size = g.call(step, x).unpack(2)
        return y, g.call("stack", [y, share * size])

    assert check(build, "x", x=1.0, share=1e-7).verdict == "pass"
    assert outcome(check(build, "x", x=1.0, share=1e-2)) == ("fail", "step")


def test_literals_defaults_and_declared_dtypes_are_promoted_for_the_check_alone():
    inner = jp.Graph("inner")
    inner.output(y=inner.input("v", (), np.float32) ** 2)
    g = jp.Graph()
    x, k = g.input("x", (), np.float32), g.input("k", default=np.float32(3))
    total = g.loop(lambda v: v + k * g.call(inner, v=x)["y"], np.float32(0), 2)
    g.output(y=total.carry)
    program = jp.compile(g)
    assert jp.testing.assert_gradients(program, {"x": 0.3}).errors["reverse"] < 1e-8
    assert program(x=0.3)["y"].dtype == np.float32


def test_modules_integers_static_leaves_and_the_seed_are_carried_along():
    def loss(tree, key):
        assert tree["name"] == "text"
        return tree["n"] * tree["layer"](-1.0 * jax.random.key_data(key))

    g = graph(lambda g, tree: g.call(loss, tree, g.key()), "tree")
    tree = {"layer": eqx.nn.PReLU(), "n": 3, "name": "text"}
    assert jp.check_gradients(g, {"tree": tree, "seed": 5}).verdict == "pass"


def test_only_the_inputs_in_wrt_are_checked():
    assert check(kernel(lambda a, b: a + off(b)), ["a"], a=1.0, b=1.0).verdict == "pass"


def test_a_million_parameters_cost_a_few_dozen_evaluations():
    report = check(kernel(lambda x: jnp.sum(x**3)), x=np.linspace(-1, 2, 10**6))
    assert report.verdict == "pass"
    assert report.evaluations <= 48


def test_assert_gradients_raises_the_report():
    with pytest.raises(AssertionError, match="fail at node 'k'"):
        jp.testing.assert_gradients(graph(kernel(off), "x"), {"x": 1.0}, allow_inconclusive=True)
    kink = graph(kernel(jnp.abs), "x")
    with pytest.raises(AssertionError, match="inconclusive at node 'k'"):
        jp.testing.assert_gradients(kink, {"x": 0.0})
    assert jp.testing.assert_gradients(kink, {"x": 0.0}, allow_inconclusive=True).node == "k"


@pytest.mark.parametrize(
    ("fn", "wrt", "rate", "error", "message"),
    [
        (abs, ["rte"], 1.0, jp.InvalidBindingNode, "Did you mean 'rate'"),
        (abs, "rate", 1, jp.GraphError, "no floating-point value"),
        (abs, None, 1, jp.GraphError, "no floating-point input"),
        (jnp.isnan, None, 1.0, jp.GraphError, "no floating-point output"),
        (jp.kernel(host=True)(abs), None, 1.0, jp.GraphError, "'k' is an effect"),
        (len, None, 1.0, jp.KernelExecutionFailed, "node 'k' failed"),
    ],
)
def test_what_cannot_be_checked_is_an_error(fn, wrt, rate, error, message):
    with pytest.raises(error, match=message):
        check(kernel(fn), wrt, rate=rate)
