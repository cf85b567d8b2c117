experiment: e.py:build
sweep:
  random: {samples: 2, space: {x: {uniform: [1, 2]}}}
