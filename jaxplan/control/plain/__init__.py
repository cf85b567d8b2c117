"""Plain JAX functions, with their loops and branches given to the primitives of `control/`."""
