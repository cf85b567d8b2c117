# Fits the Lotka-Volterra model from 64 random starts. To fit your own table:
#   jaxplan run configs/predator_prey.yaml data.file=counts.csv
experiment: ../experiments/predator_prey.py:build
precision: float64
params:
  data: {file: predator_prey_synthetic.csv, columns: [Year, Hare, Lynx]}
sweep:
  seeds: 64
  objective: {minimize: loss, over_seeds: best}
