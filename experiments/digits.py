"""Train a small network on the 8×8 handwritten digits that scikit-learn ships.

The data are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository. Stopping,
pruning and ranking see the validation rows; the test rows decide nothing.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import jaxplan as jp

Rows = tuple[Array, Array]
Training = tuple[eqx.nn.MLP, optax.OptState]


class Best(NamedTuple):
    model: Any
    loss: Any
    age: Any  # Epochs since it was found.


def splits() -> list[tuple[np.ndarray, np.ndarray]]:
    """`(images, labels)` for training, validation and test: 60%, 20% and 20% of the rows."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    parts = np.split(order, [len(order) * 3 // 5, len(order) * 4 // 5])
    return [(images[rows] / 16, labels[rows]) for rows in parts]


def network(width: int, key: Array) -> eqx.nn.MLP:
    return eqx.nn.MLP(64, 10, width, depth=1, key=key)


def cross_entropy(model: eqx.nn.MLP, rows: Rows) -> Array:
    images, labels = rows
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels).mean()


def accuracy(model: eqx.nn.MLP, rows: Rows) -> Array:
    images, labels = rows
    return jnp.mean(jax.vmap(model)(images).argmax(axis=1) == labels)


def minibatches(key: Array, rows: Rows, size: int) -> Rows:
    count = len(rows[1])
    chosen = jax.random.permutation(key, count)[: count - count % size].reshape(-1, size)
    return jax.tree.map(lambda column: column[chosen], rows)


def start_training(model: eqx.nn.MLP, rate: Array) -> Training:
    return model, optax.adamw(rate).init(eqx.filter(model, eqx.is_array))


def train_step(training: Training, batch: Rows, rate: Array) -> Training:
    model, state = training
    slope = eqx.filter_grad(cross_entropy)(model, batch)
    updates, state = optax.adamw(rate).update(slope, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


def keep_best(best: Best, model: eqx.nn.MLP, loss: Array) -> Best:
    def choose(new: Any, old: Any) -> Any:
        return jnp.where(loss < best.loss, new, old) if eqx.is_array_like(old) else old

    return jax.tree.map(choose, Best(model, loss, 0), best._replace(age=best.age + 1))


def build(width: int, max_epochs: int = 200, batch_size: int = 32) -> jp.Graph:
    train, validation, test = splits()
    g = jp.Graph("digits")
    rate = g.input("rate", shape=(), dtype=float)
    patience = g.input("patience", shape=(), default=10)

    def batches(training: jp.Ref, batch: jp.Ref) -> jp.Ref:
        return g.call(train_step, training, batch, rate)

    def epochs(carry: tuple[jp.Ref, Best]) -> jp.Next:
        training, best = carry
        rows = g.call(minibatches, g.key(id="shuffle"), train, batch_size)
        training = g.loop(batches, training, over=rows).carry
        loss = g.call(cross_entropy, training[0], validation)
        best = g.call(keep_best, best, training[0], loss)
        return jp.Next((training, best), until=best.age >= patience, record={"val": loss})

    model = g.call(network, width, g.key(id="weights"))
    start = g.call(start_training, model, rate), Best(model, jnp.inf, 0)
    loop = g.loop(epochs, start, max_epochs, on_cap="ignore", save_every=10)
    best = loop.carry[1]
    g.output(model=best.model, val_loss=best.loss, epochs=loop.iterations)
    g.output(test_accuracy=g.call(accuracy, best.model, test))
    return g
