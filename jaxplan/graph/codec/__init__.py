"""Graphs as JSON, exactly and without pickle. Code is stored by the name that it is imported by."""
