"""A backend of `lax.while_loop` and `lax.switch`, which works on every platform."""
