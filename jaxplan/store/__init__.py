"""A folder that keeps results: one SQLite file, with large arrays beside it."""

from jaxplan.store.codec import Codec
from jaxplan.store.database import FORMAT, Store

__all__ = ["FORMAT", "Codec", "Store"]
