# jaxplan run config.yaml
# jaxplan run config.yaml steps=500 step_size=0.2,0.4
function: experiment.py:fit
params: # Each goes to fit()'s argument of that name.
  steps: 200
  data: {file: observations.csv, columns: [time, signal]}
sweep:
  grid: {step_size: [0.01, 0.03, 0.1, 0.3]}
  seeds: 3
  objective: {minimize: loss}
