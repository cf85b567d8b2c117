"""Pure loops that the host runs a segment of passes at a time, so that it can save them."""
