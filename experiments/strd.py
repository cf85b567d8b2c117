"""Read files laid out as NIST's Statistical Reference Datasets. Certified values are skipped."""

import ast
import operator
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

MAX_FORMULA = 1000
"""Characters. It bounds how deeply a formula can nest."""

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: jnp.power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS = ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "arctan", "sinh", "cosh", "tanh")

Formula = float | str | tuple


class Regression(NamedTuple):
    residual: Formula
    """The model less the response, as a formula."""
    starts: dict[str, list[float]]
    """Each parameter's starting values."""
    values: dict[str, np.ndarray | float]
    """The columns of data, and the named constants."""


def read_columns(path: str | Path) -> dict[str, np.ndarray]:
    """The table under the last line that starts with `Data:`, by its lower-case column names."""
    _, found, table = Path(path).read_text(encoding="latin-1").rpartition("\nData:")
    header, _, body = table.partition("\n")
    names = header.lower().split()
    rows = [line.split() for line in body.splitlines() if line.strip("- \t")]
    if not found or not rows:
        raise ValueError(f"{path} has no table: expected a line such as 'Data: y x', then rows")
    for row in rows:
        if len(row) != len(names):
            raise ValueError(f"{path}: expected a number for each of {names}, but got {row}")
    return dict(zip(names, np.array(rows, float).T, strict=True))


def read_regression(path: str | Path) -> Regression:
    text = Path(path).read_text(encoding="latin-1").lower()
    # A parameter's row is its two starts, and then the certified values, if there are any.
    rows = re.findall(r"^ *(b\d+) *=[ \t]*(\S+)[ \t]+(\S+)", text, re.MULTILINE)
    section = re.search(r"^model:(.*?)^\s*starting values", text, re.MULTILINE | re.DOTALL)
    # An equation runs on until the next one starts.
    equations = section and re.findall(r"^(.*)=(.*(?:\n[^=\n]*$)*)", section[1], re.MULTILINE)
    if not rows or not equations:
        raise ValueError(
            f"{path} has no model: expected 'Model:', an equation such as 'y = b1*x + e', "
            "'Starting values', and rows such as 'b1 = 500 250'"
        )
    *constants, (response, model) = equations
    named = {name.strip(): float(value) for name, value in constants}
    values: dict[str, np.ndarray | float] = {"pi": np.pi, **named, **read_columns(path)}
    starts = {name: [float(first), float(second)] for name, first, second in rows}
    model = re.sub(r"\+\s*e$", "", model.strip())  # The noise.
    return Regression(parse(f"({model}) - ({response})", [*starts, *values]), starts, values)


def parse(text: str, names: Collection[str]) -> Formula:
    """A formula as a number, a name or `(function, *formulas)`. Nothing in it is ever executed."""
    text = " ".join(text.replace("[", "(").replace("]", ")").replace("^", "**").split())
    if len(text) > MAX_FORMULA:
        raise ValueError(f"a formula has {len(text)} characters, but the limit is {MAX_FORMULA}")

    def formula(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.Name(name) if name in names:
                return name
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)], formula(operand)
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):  # Safe for a base below 0.
                return jnp.power, formula(base), power
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return OPERATORS[type(op)], formula(left), formula(right)
            case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
                return getattr(jnp, name), formula(argument)
        raise ValueError(
            f"cannot read {ast.unparse(node)!r} in {text!r}: expected arithmetic on numbers and "
            f"{', '.join(names)}, or one of {', '.join(FUNCTIONS)}"
        )

    try:
        return formula(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"cannot read the formula {text!r}: {error}") from error


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    match formula:
        case str():
            return values[formula]
        case (function, *operands):
            return function(*(evaluate(operand, values) for operand in operands))
    return formula
