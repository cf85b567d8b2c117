"""From a config to stored results: trials, their batches, and reading them back."""
