# Solves three standard test problems to their final times. Robertson's needs Diffrax.
experiment: ../experiments/orbits.py:build
precision: float64
sweep:
  grid: {system: [pleiades, arenstorf, robertson]}
