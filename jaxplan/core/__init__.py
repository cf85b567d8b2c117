"""What every other part shares: errors, statuses, values, keys and fingerprints."""
