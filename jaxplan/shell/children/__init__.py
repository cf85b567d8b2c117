"""Child runs and the rows of effectful maps, and the executors that schedule them."""
