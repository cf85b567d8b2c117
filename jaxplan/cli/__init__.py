"""The `jaxplan` command. Each command imports what it needs, so `--help` does not wait for JAX."""

from jaxplan.cli.commands import main

__all__ = ["main"]
