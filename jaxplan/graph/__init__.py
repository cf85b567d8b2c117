"""What to compute: nodes, refs, the builder and the kernel registry."""
