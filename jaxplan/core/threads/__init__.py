"""Every thread that jaxplan starts, the cores that they share, and how they are stopped."""
