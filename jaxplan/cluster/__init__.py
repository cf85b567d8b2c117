"""The pool of Ray workers that `g.remote` and sweeps share. Only its modules import Ray."""
