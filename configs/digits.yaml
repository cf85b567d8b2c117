# Trains a network on scikit-learn's digits, and drops the trials that fall behind.
experiment: ../experiments/digits.py:build
sweep:
  grid: {rate: [3e-4, 3e-3, 1e-2], width: [32, 128]}
  seeds: 3
  objective: {minimize: val_loss, over_seeds: best}
  prune: {loop: epochs, metric: val, direction: minimize, rule: median, after: 20}
