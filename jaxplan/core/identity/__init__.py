"""Content hashes of code and data, equal across processes for objects that behave alike.

`walk.py` has the one traversal, and reads what a function holds. `content.py` says what every other
object holds, and `policies.py` how much of that counts. Stores keep the results, so the spelling of
a fingerprint, of a journal's digest (`data.py`) and of a survey's paths must not change.
"""

from jaxplan.core.identity.hasher import Hasher, fingerprint
from jaxplan.core.identity.policies import CODE, CONSTANTS, EXACT, SETTINGS, Policy

__all__ = ["CODE", "CONSTANTS", "EXACT", "SETTINGS", "Hasher", "Policy", "fingerprint"]
