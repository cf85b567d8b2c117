"""From settings to trials: their parameters, graphs, groups and ids."""
