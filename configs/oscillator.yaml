# Solves a Diffrax model, unchanged, for 10,000 draws of its uncertain parameters.
function: ../experiments/oscillator.py:simulate
precision: float64
params:
  start: [1.0, 0.0]
  duration: 10.0
sweep:
  random:
    samples: 10000
    space:
      stiffness: {normal: [4, 0.4]}
      damping: {log_normal: [-1.5, 0.3]}
