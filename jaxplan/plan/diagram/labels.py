"""The words in a picture."""

from collections.abc import Sequence
from dataclasses import astuple

from jaxplan.plan import variants as v
from jaxplan.plan.base import ExecutionPlan

MAX_NAME = 48
LINE_LENGTH = 30
MAX_LINES = 4


def printable(text: str) -> str:
    """`text` with newlines, control characters and the like spelled as Python escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def name(text: str) -> str:
    """An id as one line. A long one keeps both ends, as the end is what tells ids apart."""
    shown, half = printable(text), MAX_NAME // 2
    return shown if len(shown) <= MAX_NAME else f"{shown[: half - 1]}…{shown[-half:]}"


def listed(ids: Sequence[str], separator: str) -> tuple[str, ...]:
    """`ids` on a few lines. Of too many, the first ones and the last are shown."""
    lines: list[str] = []
    for count, id in enumerate(ids):
        text = name(id) + (separator if count + 1 < len(ids) else "")
        if lines and len(lines[-1]) + len(text) < LINE_LENGTH:
            lines[-1] += f" {text}"
        elif len(lines) < MAX_LINES or count + 1 == len(ids):
            lines.append(text)
        else:
            return (*lines, f"… {len(ids) - count - 1:,} more{separator} {name(ids[-1])}")
    return tuple(lines)


def details(plan: ExecutionPlan) -> list[str]:
    """What goes under the ids of `plan`."""
    match plan:
        case v.Execute():
            return []
        case v.Composite():
            return ["fused"]
        case v.Stream():
            return ["stream", f"chunks of {plan.chunk_size:,}"]
        case v.Loop(max_iterations=int(cap)):
            bound = "" if isinstance(plan.until, v.Exhaust) else "≤ "
            return ["loop", f"{bound}{cap:,} {'pass' if cap == 1 else 'passes'}"]
        case v.Remote(target=target):
            kind = "tag" if isinstance(target, v.Tag) else "worker"
            return ["remote", f"{kind} {name(*astuple(target))}"]
    return [type(plan).__name__.lower()]


def ending(plan: ExecutionPlan) -> str:
    """The label of the node that gives the value of a construct."""
    match plan:
        case v.Loop(until=v.WhenSignaled(node)):
            return f"until {name(node)}"
        case v.Loop():
            return "next pass"
        case v.Map():
            return "stack rows"
        case v.Grad():
            return "derivative"
    return "result"
