"""What users may rely on. After a deliberate change, run `python -m tests.test_public_api`."""

import ast
import dataclasses
import enum
import inspect
import subprocess
import sys
from pathlib import Path

import typer

import jaxplan as jp
import jaxplan_kernels
from docs.generate_api import returned_classes
from jaxplan.cli.commands import app

SNAPSHOT = Path(__file__).with_name("public_api.txt")
EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jp, jp.plan, jp.testing, jaxplan_kernels)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
NOT_MADE_BY_USERS = (jp.ChildBatch, jp.ChildCompletion, jp.ChildExecutor, jp.Ref, jp.Run)


def signature(fn):
    """Without annotations, which Python's versions print differently."""
    given = inspect.signature(fn).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in given]))


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    bases = [b for b in value.__mro__[1:] if b in EXPORTS.values() or b is ValueError]
    yield f"class {name}" + (f": {', '.join(b.__name__ for b in bases)}" if bases else "")
    if issubclass(value, enum.Enum):
        yield from (f"    {member.name} = {member.value}" for member in value)
        return
    if fields(value):
        yield f"    fields: {', '.join(fields(value))}"
    members = {
        key: member
        for cls in reversed(value.__mro__)
        if cls.__module__.startswith("jaxplan") and cls not in bases
        for key, member in vars(cls).items()
    }
    if name in EXPORTS and "__init__" in members and value not in NOT_MADE_BY_USERS:
        yield f"    __init__{signature(value.__init__)}"
    for key in sorted(set(members).difference(fields(value), *map(dir, bases))):
        if key.startswith("_") and key not in ("__call__", "__getitem__", "__iter__", "__len__"):
            continue
        member = getattr(value, key)
        yield f"    {key}{signature(member) if callable(member) else ''}"


def describe_command(name, command):
    yield name
    for p in command.params:
        words = [" ".join(p.opts) if p.param_type_name == "option" else p.metavar]
        words += ["|".join(type(p.default))] if isinstance(p.default, enum.StrEnum) else []
        words += ["(repeatable)"] * p.multiple
        words += [f"(default: {p.default})"] * (p.default is not None)
        yield "    " + " ".join(words)
    for key, inner in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(f"{name} {key}", inner)


def snapshot():
    lines = [line for name in sorted(EXPORTS) for line in describe(name, EXPORTS[name])]
    lines += ["", "# Returned, but not exported"]
    lines += [line for cls in returned_classes() for line in describe(cls.__name__, cls)]
    lines += ["", "# Commands", *describe_command("jaxplan", typer.main.get_command(app))]
    return "\n".join(lines) + "\n"


def test_the_public_names_signatures_and_flags_are_those_of_the_snapshot():
    assert snapshot() == SNAPSHOT.read_text(encoding="utf-8"), __doc__


def test_type_checkers_see_the_names_that_load_lazily():
    tree = ast.parse(Path(jp.__file__).read_text(encoding="utf-8"))
    seen = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    errors = {n for n in jp.__all__ if getattr(getattr(jp, n), "__module__", "").endswith("errors")}
    assert seen | errors == set(jp.__all__)


FRESH_PROCESS = """
import logging, os, signal, sys, threading, warnings

import jaxplan as jp
assert "jax" not in sys.modules

import equinox, jax, numpy

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return (
        dict(jax.config.values), dict(os.environ), numpy.geterr(), list(warnings.filters), handlers,
        list(logging.root.handlers), sys.getrecursionlimit(), threading.active_count(),
    )

before = settings()
g = jp.Graph()
loop = g.loop(lambda x: jp.Next(x * 2.0, until=x > 3), g.input("x", default=1.0), 8)
arms = {"true": lambda x: g.call("relu", x), "false": lambda x: g.call(jax.random.normal, g.key())}
g.output(y=g.branch(loop.carry > 0, arms, loop.carry))
program = jp.compile(g)
str(program.plan), program.diagnostics
assert settings() == before, [(a, b) for a, b in zip(before, settings()) if a != b]
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert jax.device_count("cpu") == 3

assert program(x=1.0)["y"] == 8
heavy = {"pandas", "matplotlib", "pydantic", "typer", "rich", "optax", "ray", "optuna", "ruamel"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""


def test_planning_starts_no_backend_and_a_pure_program_needs_no_heavy_library():
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot(), encoding="utf-8")
