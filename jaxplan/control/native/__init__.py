"""A backend that compiles a whole loop into one kernel, for a CPU or for CUDA."""
