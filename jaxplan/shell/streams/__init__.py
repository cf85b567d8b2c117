"""Streams that the shell drives, a chunk at a time."""
