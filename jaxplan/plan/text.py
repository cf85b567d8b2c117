"""A plan as indented text."""

import json
from collections.abc import Iterator
from dataclasses import astuple

from jaxplan.plan.base import ExecutionPlan
from jaxplan.plan.variants import Branch, Composite, Empty, Execute, Loop, Remote, Step, Stream


def to_text(plan: ExecutionPlan) -> str:
    return "".join(f"{line}\n" for line in _lines(plan, ""))


def _lines(plan: ExecutionPlan, indent: str) -> Iterator[str]:
    yield indent + _heading(plan)
    for label, child in plan.children():
        if label is None:
            yield from _lines(child, indent + "  ")
        else:
            yield indent + (f"  [{label}]:" if isinstance(plan, Branch) else f"  ~>{label}:")
            yield from _lines(child, indent + "    ")


def _heading(plan: ExecutionPlan) -> str:
    name = type(plan).__name__
    match plan:
        case Empty():
            return name
        case Execute(node_id) | Step(node_id):
            return f"{name}({node_id})"
        case Composite(node_ids):
            return f"{name}[{' → '.join(node_ids)}]"
        case Stream(node_ids, chunk_size):
            return f"{name}[{' → '.join(node_ids)}](chunk_size={chunk_size})"
        case Loop(node_id, _, cap):
            return f"{name}({node_id}, max={'None' if cap is None else f'Some({cap})'}):"
        case Remote(node_id, target):
            where = json.dumps(*astuple(target), ensure_ascii=False)
            return f"{name}({node_id}, target={type(target).__name__}({where})):"
    return name + "".join(f"({node_id})" for node_id in plan._own_ids()) + ":"
