"""How each of JAX's primitives is written in a kernel's basic operations."""

from jaxplan.control.native.evaluate import Rule
from jaxplan.control.native.rules import control, elementwise, indexing, keys, reductions, shapes

RULES: dict[str, Rule] = {
    name: rule
    for family in (elementwise, shapes, indexing, reductions, keys, control)
    for name, rule in family.RULES.items()
}
