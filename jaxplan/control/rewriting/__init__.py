"""Recognising the loops and branches in a jaxpr, and putting our primitives in their place."""
