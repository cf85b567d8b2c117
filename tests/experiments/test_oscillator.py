import numpy as np


def test_each_draw_ends_where_the_formula_says(run):
    table = run("oscillator", "sweep.random.samples=32").table()
    decay = table["damping"] / 2
    frequency = np.sqrt(table["stiffness"] - decay**2)
    phase = 10 * frequency
    exact = np.exp(-10 * decay) * (np.cos(phase) + decay / frequency * np.sin(phase))
    assert table["stiffness"].nunique() == 32
    np.testing.assert_allclose(table["position"], exact, rtol=0, atol=1e-7)
