"""Write `docs/api.md` from the public docstrings: `python docs/generate_api.py`.

Docstrings are read from the source, and signatures are given without annotations, so that the page
is the same under every version of Python.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jaxplan as jp
import jaxplan_kernels
from jaxplan.graph.results import LoopResult, StreamResult

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

These are the public names of `jaxplan` (imported as `jp`), `jaxplan.plan`, `jaxplan.testing` and
`jaxplan_kernels`. All other modules are internal. The examples assume that `jax`, `jnp`, `np` and
`jp` are imported. To learn jaxplan, start with [the guide](README.md).

This page is generated from the docstrings. Edit those, and run `make docs`."""

_MODULES = {"jp.": jp, "jp.plan.": jp.plan, "jp.testing.": jp.testing, "": jaxplan_kernels}
_NOT_MADE_BY_USERS = (jp.ChildBatch, jp.ChildCompletion, jp.ChildExecutor, jp.Ref, jp.Run)
_SECTION = re.compile(r"^([A-Z][a-z]+):\n((?:(?: {4}.*)?(?:\n|$))+)", re.MULTILINE)
"""A heading of a Google-style docstring, and the indented lines under it."""
_ENTRY = re.compile(r"^(\S[^:\n]*):\s", re.MULTILINE)
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Entry(NamedTuple):
    """One public function, class, method or property."""

    name: str
    value: Any
    docstring: str | None
    """The docstring in its own source: never an inherited or a generated one."""
    call: str | None
    """How it is called, or None if users do not call it."""
    is_member: bool = False


def sections() -> dict[str, list[Entry]]:
    """The entries of the page, under each of its headings."""
    result = {
        f"`{module.__name__}`": [
            entry for name, value in _exports(module) for entry in _entries(prefix + name, value)
        ]
        for prefix, module in _MODULES.items()
    }
    result["Classes that are returned but not exported"] = [
        entry for cls in returned_classes() for entry in _entries(cls.__name__, cls, is_made=False)
    ]
    return result


def returned_classes() -> list[type]:
    """The classes whose instances users get, though they do not import them."""
    results = _result(jp.load)
    display_graph = type(jp.plan.Empty().to_graph())
    run = typing.get_type_hints(jp.Run)
    containers = (_result(jp.relativize), _result(_getter(jp.Program.diagnostics)))
    classes = [
        *(LoopResult, StreamResult, results, display_graph),
        *map(_result, (results.best, jp.cache_info, jp.check_gradients)),
        *(typing.get_args(hint)[0] for hint in (*containers, run["events"], run["pending"])),
    ]
    return sorted(classes, key=lambda cls: cls.__name__)


def render() -> str:
    """The text of the page."""
    parts = [INTRODUCTION]
    for heading, entries in sections().items():
        names = [entry.name for entry in entries if not entry.is_member]
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names)
        parts += [f"## {heading}", " ·\n".join(links)]
        for entry in entries:
            parts.append(f"{'####' if entry.is_member else '###'} `{entry.name}`")
            parts += [f"```text\n{entry.call}\n```"] if entry.call else []
            parts.append(markdown(entry.docstring or ""))
            parts += _class_details(entry.value) if inspect.isclass(entry.value) else []
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown(docstring: str) -> str:
    """A Google-style docstring as Markdown, with lists for its entries and fenced examples."""

    def section(match: re.Match[str]) -> str:
        title, text = match[1], textwrap.dedent(match[2]).strip()
        if title in ("Args", "Attributes", "Raises"):
            text = _ENTRY.sub(r"- `\1`: ", text).replace("\n    ", "\n  ")
        return f"**{title}**\n\n{text}\n\n"

    return _DOCTEST.sub(r"```pycon\n\g<0>\n```", _SECTION.sub(section, docstring)).strip()


def _result(function: Any) -> Any:
    return typing.get_type_hints(function)["return"]


def _getter(member: Any) -> Any:
    """The function of a property, cached or not."""
    return member.fget if isinstance(member, property) else member.func


def _exports(module: Any) -> list[tuple[str, Any]]:
    """A module's public functions and classes in alphabetical order, with the errors last."""
    pairs = [(name, getattr(module, name)) for name in module.__all__]
    pairs = [(name, value) for name, value in pairs if not inspect.ismodule(value)]
    return sorted(pairs, key=lambda pair: (_is_error(pair[1]), pair[0].lower(), pair[0]))


def _is_error(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def _public_bases(cls: type) -> list[type]:
    exported = [value for module in _MODULES.values() for _, value in _exports(module)]
    return [base for base in cls.__mro__[1:] if base in exported]


def _entries(name: str, value: Any, is_made: bool = True) -> Iterator[Entry]:
    """The entry of a function, or those of a class and its members."""
    if not inspect.isclass(value):
        yield Entry(name, value, _docstring(value), _call(name, value))
        return
    is_made = is_made and value not in _NOT_MADE_BY_USERS and "__init__" in vars(value)
    is_made &= not issubclass(value, enum.Enum)
    call = _call(name, value.__init__) if is_made else None
    yield Entry(name, value, ast.get_docstring(_source(value)), call)
    # What a public base has is documented there, even if this class overrides it.
    inherited = {key for base in _public_bases(value) for key in dir(base)}
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("jaxplan")]
    for key in dict.fromkeys(getattr(n, "name", "_") for cls in ours for n in _source(cls).body):
        if key in inherited or (key.startswith("_") and key != "__call__"):
            continue
        member = inspect.getattr_static(value, key)
        if isinstance(member, property | functools.cached_property):
            member, call = _getter(member), None
        else:
            member = getattr(value, key)
            call = _call(f"{value.__name__}.{key}", member)
        yield Entry(f"{value.__name__}.{key}", member, _docstring(member), call, is_member=True)


def _docstring(function: Any) -> str | None:
    return inspect.cleandoc(function.__doc__) if function.__doc__ else None


@functools.cache
def _source(cls: type) -> ast.ClassDef:
    module = ast.parse(Path(inspect.getfile(cls)).read_text(encoding="utf-8"))
    classes = (node for node in module.body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == cls.__name__)


def _call(name: str, function: Any) -> str:
    """`name(parameters)`. A default that is only a marker is shown as `...`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"=<[^>]*>", "=...", name + str(inspect.Signature(parameters)))
    return textwrap.fill(text, width=100, subsequent_indent="    ")


def _class_details(cls: type) -> Iterator[str]:
    """Its nearest public base, and its fields or members with the strings that follow them."""
    for base in _public_bases(cls)[:1]:
        yield f"It is a subclass of `{base.__name__}`."
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple | enum.Enum)
    docstring = ast.get_docstring(_source(cls)) or ""
    fields = []
    for statement, following in itertools.pairwise([*_source(cls).body, None]):
        if isinstance(statement, ast.AnnAssign | ast.Assign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            name, text = ast.unparse(target), _string(following)
            is_listed = re.search(rf"^ {{4}}(\w+, )*{name}(, \w+)*:", docstring, re.MULTILINE)
            if not name.startswith("_") and (text or (is_record and not is_listed)):
                fields.append(f"- `{name}`: {text}" if text else f"- `{name}`")
    if fields:
        yield f"**{'Members' if issubclass(cls, enum.Enum) else 'Fields'}**\n\n" + "\n".join(fields)


def _string(statement: ast.stmt | None) -> str:
    """The text of a statement that is only a string, on one line, or else an empty string."""
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return " ".join(text.split())
    return ""


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
