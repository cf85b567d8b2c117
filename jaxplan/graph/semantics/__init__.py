"""What each kind of node computes and requires, stated once for every executor."""
