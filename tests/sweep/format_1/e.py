"""The first release ran this on c.yaml, and left its trials suspended. Never change it."""

import jax

import jaxplan as jp


@jp.kernel(host=True)
def measure(x):
    with open("effects", "a") as log:
        log.write(".")
    return x / 3.0


def step(x):
    yield jp.Effect(measure.fn, x)
    return x * (yield jp.Suspend("factor?"))


def build():
    g = jp.Graph()
    x = g.call(measure, g.call(measure, g.input("x")))
    g.output(y=g.step(step, x), noise=g.call(jax.random.uniform, g.key()))
    return g
