"""Loops and branches as JAX primitives, and the backends that run them. It knows no graphs."""
