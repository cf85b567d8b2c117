"""Running the trials that a store lacks: in batches, here or on a cluster."""
