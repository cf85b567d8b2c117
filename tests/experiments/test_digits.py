import jax
import numpy as np
from numpy.testing import assert_allclose

from experiments import digits


def assert_best_model_is_good(results):
    best, (_, validation, test) = results.best(), digits.splits()
    model = best.output("model", like=digits.network(best.params["width"], jax.random.key(0)))
    score = jax.jit(lambda: (digits.accuracy(model, test), digits.cross_entropy(model, validation)))
    assert_allclose(score(), [best.output("test_accuracy"), best.output("val_loss")], rtol=1e-4)
    assert best.output("test_accuracy") >= 0.96
    assert best.output("epochs") < 200
    assert {trial.status for trial in results} == {"completed", "pruned"}


def test_no_image_is_in_two_splits():
    images = np.concatenate([images for images, _ in digits.splits()])
    assert len(np.unique(images, axis=0)) == len(images) == 1797


def test_a_small_sweep_prunes_stops_early_and_gives_back_a_good_model(run):
    assert_best_model_is_good(run("digits", "width=32", "rate=3e-4,1e-2", "sweep.seeds=2"))


def test_the_whole_sweep_does_too(full, run):
    results = run("digits")
    assert len(results) == 18
    assert_best_model_is_good(results)
