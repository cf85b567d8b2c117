# Streams a series at several chunk sizes. For NIST's own files:
#   jaxplan run configs/moments.yaml 'series.path=nist_univariate/*.dat'
experiment: ../experiments/moments.py:build
precision: float64
params:
  series: {path: moments_synthetic.dat}
sweep:
  grid: {chunk_size: [1, 7, 64, 1000]}
