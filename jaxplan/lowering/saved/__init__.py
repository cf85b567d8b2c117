"""Pure loops with `save_every`, which the host runs a segment of passes at a time."""
