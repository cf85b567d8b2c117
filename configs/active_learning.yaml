# Probes a slow, synthetic simulator, and then waits for approval (exit status 3):
#   jaxplan answer runs/active_learning ID true
experiment: ../experiments/active_learning.py:build
precision: float64
params:
  budget: 12
  seconds: 0.5
