"""Stored results, read back: ranking, tables, exports and the report."""
