"""Walking a pure plan under a JAX trace: each construct becomes JAX operations."""
