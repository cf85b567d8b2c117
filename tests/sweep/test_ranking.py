import math

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store import Store
from jaxplan.store.results import Outcome, save_outcomes, start_sweep

LOSSES = {"lucky": [0, 9], "steady": [3, 2], "diverges": [math.nan, 1]}


@pytest.mark.parametrize(
    ("direction", "over_seeds", "best"),
    [
        ("minimize", "mean", "steady1"),
        ("minimize", "best", "lucky0"),
        ("maximize", "mean", "lucky1"),
    ],
)
def test_seeds_are_ranked_by_their_mean_or_their_best(tmp_path, direction, over_seeds, best):
    trials = [(f"{name}{seed}", {"name": name}, seed) for name in LOSSES for seed in (0, 1)]
    with Store(tmp_path, write=True) as store:
        start_sweep(store, {"objective": {direction: "loss", "over_seeds": over_seeds}}, trials)
        encode = store.codec.encode
        for id, params, seed in trials:
            outputs = encode({"loss": np.array(LOSSES[params["name"]][seed])})
            save_outcomes(store, [Outcome(id, "completed", outputs, encode({}))])
    assert jp.load(tmp_path).best().id == best
