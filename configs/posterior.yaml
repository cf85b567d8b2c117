# Samples the Lotka-Volterra model's posterior, with its chains as lanes. For your own table:
#   jaxplan run configs/posterior.yaml data.file=counts.csv
experiment: ../experiments/posterior.py:build
precision: float64
params:
  data: {file: predator_prey_synthetic.csv, columns: [Year, Hare, Lynx]}
  chains: 4
  warmup: 500
  draws: 1000
