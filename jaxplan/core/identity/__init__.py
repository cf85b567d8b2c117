"""Content hashes of code and data, equal across processes for objects that behave alike."""

from jaxplan.core.identity.hasher import Hasher, fingerprint

__all__ = ["Hasher", "fingerprint"]
