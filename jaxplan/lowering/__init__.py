"""Pure nodes as JAX functions: loops, branches, lanes and the executable cache."""
