"""A folder that keeps results: one SQLite file, with large arrays beside it."""

from jaxplan.store.database import FORMAT, Store
from jaxplan.store.values.codec import Codec

__all__ = ["FORMAT", "Codec", "Store"]
