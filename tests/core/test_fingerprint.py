import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.core.identity import CODE, CONSTANTS, EXACT, SETTINGS, Hasher, arrays, fingerprint
from jaxplan.core.identity.data import digest
from jaxplan.graph.builder import definition

PRELUDE = """
import collections, dataclasses, enum, functools, logging, pathlib, re, typing
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax, scipy.special
import jaxplan as jp
"""

# Each defines `f`, which must depend on the value written as @@.
CASES = {
    "constant": "f = lambda x: x * @@",
    "default": "def f(x, k=@@): return x * k",
    "keyword default": "def f(x, *, k=@@): return x * k",
    "closure": "f = (lambda k: lambda x: x * k)(@@)",
    "helper": "def h(x): return x * @@\ndef f(x): return [h(y) for y in x]",
    "global": "K = {'a': {@@, 'b', 'c'}}\ndef f(x): return x in {'p', 'q', 'r'} or K",
    "large array": "A = np.zeros(9999); A[5000] = @@\ndef f(x): return A @ x",
    "jax array": "A = jnp.full(3, @@, jnp.bfloat16)\ndef f(x): return A @ x",
    "key": "A = jax.random.key(@@)\ndef f(): return A",
    "recursion": "def g(n): return f(n - @@)\ndef f(n): return n and g(n)",
    "partial": "f = functools.partial(jnp.sum, axis=@@)",
    "jit": "f = jax.jit(lambda x: x * @@)",
    "static": "f = jax.jit(lambda a, b, c: a, static_argnums=@@)",
    "transforms": "f = jax.vmap(jax.grad(jax.checkpoint(lambda x: x * @@)))",
    "jvp": "f = jax.custom_jvp(jnp.sin)\nf.defjvp(lambda p, t: (p[0], @@ * t[0]))",
    "vjp": "f = jax.custom_vjp(lambda x: x)\nf.defvjp(lambda x: (x, 0), lambda _, g: (@@ * g,))",
    "filter_jit": "f = eqx.filter_jit(lambda x: x * @@)",
    "cache": "f = functools.cache(lambda x: x * @@)",
    "method": "class C:\n def m(s): return s.p\n @property\n def p(s): return @@\nf = C().m",
    "slots": "class C:\n __slots__ = ('a',)\nf = C(); f.a = @@",
    "module": "class M(eqx.Module):\n k: int = eqx.field(static=True)\nf = M(@@)",
    "module method": "class M(eqx.Module):\n k: int\n def m(s): return s.k * @@\nf = M(1).m",
    "network": "f = eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(@@))",
    "dataclass": "@dataclasses.dataclass\nclass D:\n k: int = @@\ndef f(): return D()",
    "named tuple": "class N(typing.NamedTuple):\n k: int = @@\ndef f(): return N()",
    "enum": "class E(enum.Enum):\n A = @@\ndef f(): return E.A.value",
    "kernel": "f = jp.kernel(lambda x: x * @@)",
    "treedef": "f = jax.tree.structure({@@: eqx.nn.Dropout()})",
    "optimiser": "f = optax.adam(@@ / 1000)",
    "schedule": "f = optax.adamw(optax.cosine_decay_schedule(0.1, @@))",
    "library objects": "f = logging.getLogger('a'), re.compile('@@'), pathlib.Path('a'), "
    "np.sin, scipy.special.erf, jnp.add, jnp.float32, jax.nn.relu, np.dtype('f4'), slice(1)",
}


def made(source, filename="a.py"):
    scope = {"__name__": __name__}
    exec(compile(PRELUDE + source, filename, "exec", dont_inherit=True), scope)
    return scope["f"]


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_an_edit_changes_the_fingerprint_and_a_move_does_not(source):
    one, two = source.replace("@@", "1"), source.replace("@@", "2")
    assert fingerprint(made(one)) == fingerprint(made("# note\n\n" + one, "b.py"))
    assert fingerprint(made(one)) != fingerprint(made(two))


def test_fingerprints_are_equal_in_another_process():
    sources = [source.replace("@@", "1") for source in CASES.values()]
    script = (
        "from jaxplan.core.identity import fingerprint\n"
        f"for source in {sources!r}:\n"
        f"    exec({PRELUDE!r} + source, scope := {{'__name__': '__main__'}})\n"
        "    print(fingerprint(scope['f']))"
    )
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    here = {name: fingerprint(made(source)) for name, source in zip(CASES, sources, strict=True)}
    assert dict(zip(CASES, printed.split(), strict=True)) == here


def test_names_docstrings_and_layout_do_not_count():
    plain = "def h(x): return x\ndef f(a, b):\n c = a + b; return h(c) * 2"
    dressed = "def k(y):\n 'Doc.'\n return y\ndef g(p, q):\n 'Doc.'\n r = (p +\n q)\n"
    assert fingerprint(made(plain)) == fingerprint(made(dressed + " return k(r) * 2\nf = g"))


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("def f(a, b): return a - b", "def f(b, a): return b - a"),
        ("def f(a, b): return lambda: a - b", "def f(a, b): return lambda: b - a"),
        ("def f(x): return jnp.sin(x)", "def f(x): return jnp.cos(x)"),
        ("def f(x): return g(x, a=1)", "def f(x): return g(x, b=1)"),
        ("def f(x): return x < 1", "def f(x): return x <= 1"),
        ("f = jp.kernel(abs)", "f = jp.kernel(differentiable=False)(abs)"),
        ("f = np.frompyfunc(lambda x: 1, 1, 1)", "f = np.frompyfunc(lambda x: 2, 1, 1)"),
    ],
)
def test_code_that_behaves_differently_differs(one, two):
    assert fingerprint(made(one)) != fingerprint(made(two))


@pytest.mark.parametrize(
    "source",
    [
        "import mine\ndef f(): return mine.used()",
        "def f():\n from mine import used\n return used()",
    ],
)
def test_only_the_used_part_of_a_users_module_counts(source, monkeypatch):
    def with_module(text):
        module = type(sys)("mine")
        exec(text, vars(module))
        monkeypatch.setitem(sys.modules, "mine", module)
        return fingerprint(made(source))

    first = with_module("used = lambda: 1\nother = 1")
    assert first == with_module("used = lambda: 1\nother = 2")
    assert first != with_module("used = lambda: 2\nother = 1")


def test_without_captures_only_code_counts():
    def code(log, k):
        source = f"log = {log}\ndef h(): return {k}\ndef f(): log.append(h())"
        return fingerprint(made(source), policy=CODE)

    assert code([], 1) == code([1, 2], 1) != code([], 2)


@pytest.mark.parametrize(
    ("source", "counted_by"),
    [
        ("log = [@@]\ndef f(): log.append(0)", [EXACT]),
        ("n = @@\ndef f():\n global n\n n += 1", [EXACT]),
        ("table = {'k': @@}\ndef f(): return table['k']", [EXACT, SETTINGS]),
        ("K = @@\ndef f(): return K", [EXACT, SETTINGS, CONSTANTS]),
        ("def f(): return @@", [EXACT, SETTINGS, CONSTANTS, CODE]),
    ],
)
def test_each_policy_leaves_out_more(source, counted_by):
    one, two = (made(source.replace("@@", value)) for value in "12")
    policies = [EXACT, SETTINGS, CONSTANTS, CODE]
    assert [p for p in policies if Hasher(p)(one) != Hasher(p)(two)] == counted_by


def test_opaque_objects_and_tracers_equal_only_themselves():
    lock = threading.Lock()
    assert fingerprint(lock) == fingerprint(lock)
    assert len({fingerprint(make()) for make in [threading.Lock, object] * 20}) == 40
    seen = []
    jax.make_jaxpr(lambda x, y: seen.extend(map(fingerprint, (x, y, x))))(1.0, 1.0)
    assert seen[0] == seen[2] != seen[1]


def test_opaque_objects_may_count_by_their_class():
    makers = [threading.Lock, object] * 20
    assert len({Hasher(EXACT.portable)(make()) for make in makers}) == 2


def test_a_memory_map_is_hashed_in_blocks_as_the_array_that_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 64)
    array = np.asfortranarray(np.arange(300.0).reshape(100, 3))
    np.save(tmp_path / "a.npy", array)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for rows in (slice(None), slice(0, 50), slice(50, 100), slice(None, None, 2)):
        assert fingerprint(mapped[rows]) == fingerprint(array[rows])


def test_cycles_and_depth_are_hashed_alike_from_any_start():
    def ring(last):
        a, b, c = [0], [0], [last]
        a.append(b), b.append(c), c.append(a)
        return a, b

    hasher, (a, b) = Hasher(), ring(1)
    assert hasher(b) != hasher(a) == fingerprint(ring(1)[0]) != fingerprint(ring(2)[0])
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert fingerprint(deep) != fingerprint([deep])


def test_a_rebuilt_graph_has_the_same_fingerprint():
    def build(scale):
        g = jp.Graph()
        g.output(y=g.loop(lambda x: g.call(np.add, x, scale) * 2, g.input("x"), 3).carry)
        return definition(g)

    assert fingerprint(build(1.0)) == fingerprint(build(1.0)) != fingerprint(build(2.0))


values = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, "1", "", b"1"]),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner, inner),
    max_leaves=4,
)


@given(values, values)
def test_plain_values_match_exactly_when_they_are_the_same(a, b):
    assert (fingerprint(a) == fingerprint(b)) == (repr(a) == repr(b))


def test_a_replaced_print_changes_no_fingerprint(monkeypatch):
    def kernel(x):
        print(x)

    before = fingerprint(kernel)
    monkeypatch.setattr("builtins.print", lambda *args: None)
    assert fingerprint(kernel) == before


def test_a_journals_digest_keeps_its_released_value():
    value = {"b": [1, 2.5, None, {"x", "y"}], "a": (np.arange(3, dtype=np.int32), b"z", len)}
    assert digest(value) == "aa677db1c033944fc3fd806c7f29960b"


def test_a_value_whose_cycles_branch_has_a_digest():
    def knot(label):
        items = [label]
        items += [items, items]
        return items

    assert digest(knot(1)) == digest(knot(1)) != digest(knot(2))
