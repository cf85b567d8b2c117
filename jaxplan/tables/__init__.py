"""Data files as arrays. A table never loses, gains or merges a row or a column in silence.

`formats.py` is the way in. A text table passes through `text.py` (bytes to text), `rows.py`
(lines to cells), `layout.py` (the header), `body.py` (which rows are data) and `reader.py` (cells
to numbers). Nothing here imports JAX.
"""
