# Fits the model that a file states, from each of its two starts. For NIST's own files:
#   jaxplan run configs/nist.yaml 'problem.path=nist_nonlinear/*.dat'
experiment: ../experiments/nist.py:build
precision: float64
params:
  problem: {path: nist_synthetic.dat}
sweep:
  grid: {start: [1, 2]}
