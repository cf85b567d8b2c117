"""HTML in which a string is always text, unless these functions made it."""

import html
from collections.abc import Iterable, Sequence


class Html(str):
    __slots__ = ()


def join(*children: str) -> Html:
    return Html("".join(c if isinstance(c, Html) else html.escape(c) for c in children))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`name` may end in a class, as `div.grid` does."""
    name, _, kind = name.partition(".")
    pairs = attributes | ({"class": kind} if kind else {})
    opening = name + "".join(f' {key}="{html.escape(value)}"' for key, value in pairs.items())
    return Html(f"<{opening}>" + ("" if name in ("img", "meta") else f"{join(*children)}</{name}>"))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", name) for name in header))) if header else ""
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.panel", tag("table", head, tag("tbody", *body)))


def section(title: str, note: str, *content: str) -> Html:
    return tag("section", tag("h2", title), note and tag("p", note), *content)
