"""The ways in for functions that were written in plain JAX, with no graph."""
