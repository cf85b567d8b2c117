"""Flat functions as jaxprs, and what it takes to define a primitive with rules of its own."""
