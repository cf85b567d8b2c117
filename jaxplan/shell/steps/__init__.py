"""Steps, which are generators, and the ordinary Python that they and host kernels run."""
