"""What the shell needs to run a loop, a map or a stream with the types that a region would give."""
