"""From a jaxpr to the flat list of operations that a kernel is written from."""
