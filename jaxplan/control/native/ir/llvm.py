"""A function as LLVM's text, in scalars or in vectors of any width.

A value that is the same in every slot stays a scalar. The text is written directly, because
llvmlite's own builder takes longer than LLVM then does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxplan.control.native.ir import analysis
from jaxplan.control.native.ir.flow import Routine
from jaxplan.control.native.ir.memory import Memory
from jaxplan.control.native.ir.values import BOOL, I32, LexicalScope, Value

# By operation: its instruction for floats, for signed integers, and for other types.
_INSTRUCTIONS = {
    **{op: (f"f{op}", op, op) for op in ("add", "sub", "mul", "and", "or", "xor", "shl", "neg")},
    **{op: (f"f{op}", f"s{op}", f"u{op}") for op in ("div", "rem")},
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in ("lt", "le")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "unordered": ("fcmp uno", "", ""),
    "shr": ("", "ashr", "lshr"),
}
_INTRINSICS = {
    **{op: op for op in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "ctpop")},
    **{"abs": "fabs", "max": "maximum", "min": "minimum", "ctlz": "ctlz", "cttz": "cttz"},
}
_MOST_TERMS = 4
_STORED_BOOL = np.dtype(np.uint8)


def _scalar(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _literal(number: Any) -> str:
    if number.dtype.kind == "f":
        return f"0x{int(np.float64(number).view(np.uint64)):016X}"
    return str(int(number))


def _conversion(old: np.dtype, new: np.dtype) -> str:
    if new.kind == "f" and old.kind == "f":
        return "fpext" if new.itemsize > old.itemsize else "fptrunc"
    if new.kind == "f":
        return "sitofp" if old.kind == "i" else "uitofp"
    if old.kind == "f":
        return "fptosi" if new.kind == "i" else "fptoui"
    if old.kind == "b" or new.itemsize > old.itemsize:
        return "sext" if old.kind == "i" else "zext"
    return "trunc" if new.itemsize < old.itemsize else "bitcast"


class Module:
    """The text of a kernel, with the routines and tables that it uses.

    Vectors have `width` elements. Private memory interleaves the copies of `slots` lanes. That is
    the width on a CPU, and on a GPU the threads of a warp, each of which knows its own `%slot`.
    """

    def __init__(self, width: int, slots: int) -> None:
        self.width, self.slots = width, slots
        self._globals: dict[Any, str] = {}
        self._parts: list[str] = []

    def kernel(self, header: str, scope: LexicalScope, live: set[Value]) -> tuple[str, int]:
        """The whole text, and the bytes of scratch memory for one vector's or warp's slots.

        `header` opens the function. It defines `%scratch`, and `%a0`, `%a1`... for the arguments.
        """
        offsets, size = analysis.lay_out(scope, live, self.slots)
        lines = _Function(self, scope, live, (), offsets).lines()
        return "\n".join([*self._parts, header, *lines, "ret void", "}"]), size

    def type(self, dtype: np.dtype, is_wide: bool) -> str:
        return f"<{self.width} x {_scalar(dtype)}>" if is_wide else _scalar(dtype)

    def suffix(self, dtype: np.dtype, is_wide: bool) -> str:
        scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else _scalar(dtype)
        return f"v{self.width}{scalar}" if is_wide else scalar

    def call(self, result: str, name: str, args: Sequence[tuple[str, str]]) -> str:
        """A call of an intrinsic, with arguments as `(type, value)`."""
        if name not in self._globals:
            self._globals[name] = name
            self._parts.append(f"declare {result} @{name}({', '.join(t for t, _ in args)})")
        return f"call {result} @{name}({', '.join(map(' '.join, args))})"

    def table(self, memory: Memory) -> str:
        if (data := memory.source.tobytes()) not in self._globals:
            name = self._globals[data] = f"@table{len(self._globals)}"
            text = "\\" + data.hex("\\")
            self._parts.append(f'{name} = private constant [{len(data)} x i8] c"{text}", align 64')
        return self._globals[data]

    def results(self, routine: Routine, is_wide: bool) -> str:
        return f"{{{', '.join(self.type(x.dtype, is_wide) for x in routine.results)}}}"

    def routine(self, routine: Routine, is_wide: bool) -> str:
        if (routine, is_wide) not in self._globals:
            name = self._globals[routine, is_wide] = f"@{routine.name}.{len(self._globals)}"
            live = analysis.used(routine.scope, routine.results)
            function = _Function(self, routine.scope, live, routine.params if is_wide else (), {})
            results = self.results(routine, is_wide)
            params = ", ".join(f"{self.type(p.dtype, is_wide)} %{p.attr}" for p in routine.params)
            header = f"define internal fastcc {results} {name}({params}) noinline nounwind {{"
            lines = function.lines(routine.results, results, is_wide)
            self._parts.append("\n".join([header, *lines, "}"]))
        return self._globals[routine, is_wide]


class _Function:
    def __init__(
        self,
        module: Module,
        scope: LexicalScope,
        live: set[Value],
        wide: Sequence[Value],
        offsets: dict[Memory, int],
    ) -> None:
        self.module, self.scope, self.live, self.offsets = module, scope, live, offsets
        self.wide = analysis.varying(scope, live, wide) if module.width > 1 else set()
        self.names: dict[Any, str] = {}
        self.defined_at: dict[Value, int] = {}
        self.terms: dict[Value, int] = {}
        self.allocas = ["%nowhere = alloca i64"]
        self.text: list[str] = []
        self.count = 0
        self.label("start")

    def lines(self, results: Sequence[Value] = (), type: str = "", wide: bool = False) -> list[str]:
        self.block(self.scope, "")
        packed = "poison"
        for i, x in enumerate(results):
            packed = self.emit(f"insertvalue {type} {packed}, {self.typed(x, wide)}, {i}")
        return [
            *self.allocas,
            "br label %start",
            *self.text,
            *[f"ret {type} {packed}"] * bool(type),
        ]

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def emit(self, instruction: str) -> str:
        self.text.append(f"{(name := self.fresh())} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.text.append(f"{name}:")
        self.here = name

    def name(self, x: Value, is_wide: bool) -> str:
        """`x`, as a vector if `is_wide`."""
        if x.op == "constant":
            return f"splat ({_scalar(x.dtype)} {_literal(x.attr)})" if is_wide else _literal(x.attr)
        assert is_wide or x not in self.wide, f"{x.op} differs between slots"
        if not is_wide or x in self.wide:
            return self.names[x]
        if (x, "wide") not in self.names:  # It is spread where it is made, outside later loops.
            type, name = self.module.type(x.dtype, True), self.fresh()
            self.text[self.defined_at[x]] += (
                f"\n{name}.0 = insertelement {type} poison, {self.typed(x, False)}, i32 0"
                f"\n{name} = shufflevector {type} {name}.0, {type} poison, "
                f"{self.module.type(I32, True)} zeroinitializer"
            )
            self.names[x, "wide"] = name
        return self.names[x, "wide"]

    def typed(self, x: Value, is_wide: bool) -> str:
        return f"{self.module.type(x.dtype, is_wide)} {self.name(x, is_wide)}"

    def numbers(self, scalar: str, values: Any) -> str:
        return f"<{', '.join(f'{scalar} {n}' for n in values)}>"

    def block(self, scope: LexicalScope, exit: str) -> None:
        for value in scope.body:
            if value not in self.live:
                continue
            if value.op in ("loop", "if", "leave"):
                self.control(value, exit)
            elif value.op == "store":
                self.store(value)
            elif value.op != "allocate":
                self.names[value] = self.operation(value, value in self.wide)
                self.defined_at[value] = len(self.text) - 1

    def control(self, value: Value, exit: str) -> None:
        inside, after = self.fresh("b"), self.fresh("b")
        if value.op == "leave":
            self.text.append(
                f"br {self.typed(value.args[0], False)}, label %{exit}, label %{after}"
            )
        else:
            test = "".join(f"{self.typed(x, False)}, " for x in value.args)
            self.text.append(f"br {test}label %{inside}" + f", label %{after}" * bool(test))
            self.label(inside)
            self.block(value.attr.scope, after)
            self.text.append(f"br label %{after if test else inside}")
        self.label(after)

    def operation(self, value: Value, is_wide: bool) -> str:
        op, args, module = value.op, value.args, self.module
        if op in analysis.CALLS:
            return self.call(value, is_wide)
        type = module.type(value.dtype, is_wide)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op]["fi".find(args[0].dtype.kind)]
            operands = [self.typed(args[0], is_wide), *(self.name(x, is_wide) for x in args[1:])]
            name = self.emit(f"{instruction} {', '.join(operands)}")
            if type == "i32" and op in ("add", "sub"):
                return self.term(value, name)
            is_partial = op in ("shl", "shr") and args[1].op != "constant"
            return self.emit(f"freeze {type} {name}") if is_partial else name
        if op in _INTRINSICS:
            typed = [(type, self.name(x, is_wide)) for x in args]
            typed += [("i1", "0")] * (op in ("ctlz", "cttz"))
            name = f"llvm.{_INTRINSICS[op]}.{module.suffix(value.dtype, is_wide)}"
            return self.emit(module.call(type, name, typed))
        match op:
            case "where":
                flag = self.typed(args[0], args[0] in self.wide)
                yes, no = (self.typed(x, is_wide) for x in args[1:])
                return self.emit(f"select {flag}, {yes}, {no}")
            case "convert" | "view":
                kind = "bitcast" if op == "view" else _conversion(args[0].dtype, value.dtype)
                name = self.emit(f"{kind} {self.typed(args[0], is_wide)} to {type}")
                return self.emit(f"freeze {type} {name}") if kind.startswith("fpto") else name
            case "load":
                return self.load(value, is_wide)
            case "result":
                results = module.results(args[0].attr, is_wide)
                return self.emit(f"extractvalue {results} {self.names[args[0]]}, {value.attr}")
            case "parameter":
                return f"%{value.attr}"
            case "take":
                return self.emit(
                    f"atomicrmw add ptr %queue, {self.typed(args[0], False)} monotonic"
                )
        return self.across_slots(value, is_wide)

    def term(self, value: Value, name: str) -> str:
        """A scalar sum, which is hidden from LLVM once it is long.

        If one term is a loop's counter, as in a hash of it, LLVM's loop strength reduction tries
        every grouping of the terms. On Threefry that takes half a minute.
        """
        count = sum(self.terms.get(x, 1) for x in value.args)
        if count > _MOST_TERMS:
            return self.emit(f'call i32 asm "", "=r,0"(i32 {name}) nounwind memory(none)')
        self.terms[value] = count
        return name

    def across_slots(self, value: Value, is_wide: bool) -> str:
        (x,), width = value.args, self.module.width
        if value.op == "ramp" and is_wide:
            return self.emit(f"add {self.typed(x, True)}, {self.numbers('i64', range(width))}")
        if value.op == "bits":
            bits = self.emit(f"bitcast {self.typed(x, width > 1)} to i{width}")
            return self.emit(f"zext i{width} {bits} to i64") if width < 64 else bits
        if x not in self.wide:
            return self.name(x, False)
        if value.op == "any":
            return self.any(x)
        if value.op == "first":
            return self.emit(f"extractelement {self.typed(x, True)}, i32 0")
        order = self.numbers("i32", (i ^ value.attr for i in range(width)))
        both = self.typed(x, True)
        return self.emit(f"shufflevector {both}, {both}, <{width} x i32> {order}")

    def any(self, flag: Value) -> str:
        if flag not in self.wide:
            return self.name(flag, False)
        bits = self.emit(f"bitcast {self.typed(flag, True)} to i{self.module.width}")
        return self.emit(f"icmp ne i{self.module.width} {bits}, 0")

    def call(self, value: Value, is_wide: bool) -> str:
        routine = value.attr
        results, name = self.module.results(routine, is_wide), self.module.routine(routine, is_wide)
        args = ", ".join(self.typed(x, is_wide) for x in value.args[: len(routine.params)])
        if value.op == "call":
            return self.emit(f"call fastcc {results} {name}({args})")
        is_needed, before = self.any(value.args[-1]), self.here
        inside, after = self.fresh("b"), self.fresh("b")
        odds = '!prof !{!"branch_weights", i32 1, i32 2000}'
        self.text.append(f"br i1 {is_needed}, label %{inside}, label %{after}, {odds}")
        self.label(inside)
        register = self.emit(f"call fastcc {results} {name}({args})")
        self.text.append(f"br label %{after}")
        self.label(after)
        return self.emit(f"phi {results} [{register}, %{inside}], [undef, %{before}]")

    def variable(self, memory: Memory) -> str:
        if memory not in self.names:
            self.names[memory] = self.fresh()
            type = self.module.type(memory.dtype, memory in self.wide)
            self.allocas.append(f"{self.names[memory]} = alloca {type}")
        return self.names[memory]

    def address(self, memory: Memory, index: Value, slot: Sequence[Value]) -> tuple[str, bool]:
        """A pointer, or a vector of them if the slots' elements are not side by side."""
        module, element = self.module, f"[{memory.dtype.itemsize} x i8]"
        if memory.kind in ("input", "output"):
            base = f"%a{memory.source}"
        elif memory.kind == "table":
            base = module.table(memory)
        else:
            base = self.emit(f"getelementptr i8, ptr %scratch, i64 {self.offsets[memory]}")
        if memory.kind != "private" and index.op == "ramp" and index.args[0] not in self.wide:
            index = index.args[0]
        is_scattered = index in self.wide
        place = self.typed(index, is_scattered)
        if memory.kind == "private":
            if is_scattered:
                own = f"<{module.width} x i64> {self.numbers('i64', range(module.width))}"
            elif slot:
                own = self.typed(slot[0], False)
            else:
                own = "i64 %slot" if module.slots > module.width else "i64 0"
            element, place = f"[{module.slots} x {element}]", f"{place}, {own}"
        return self.emit(f"getelementptr {element}, ptr {base}, {place}"), is_scattered

    def everywhere(self, kind: str, dtype: np.dtype) -> tuple[str, list[tuple[str, str]]]:
        """The name of a gather or a scatter with no mask, and its last arguments."""
        module = self.module
        name = f"llvm.masked.{kind}.{module.suffix(dtype, True)}.v{module.width}p0"
        return name, [("i32", str(dtype.itemsize)), (module.type(BOOL, True), "splat (i1 1)")]

    def load(self, value: Value, is_wide: bool) -> str:
        memory, (index, *slot), module = value.attr, value.args, self.module
        result = module.type(value.dtype, is_wide)
        if memory.kind == "variable":
            return self.emit(f"load {result}, ptr {self.variable(memory)}")
        dtype = _STORED_BOOL if value.dtype == BOOL else value.dtype
        type, (pointer, is_scattered) = (
            module.type(dtype, is_wide),
            self.address(memory, index, slot),
        )
        if is_scattered:
            name, rest = self.everywhere("gather", dtype)
            args = [(f"<{module.width} x ptr>", pointer), *rest, (type, "poison")]
            register = self.emit(module.call(type, name, args))
        else:
            register = self.emit(f"load {type}, ptr {pointer}, align {dtype.itemsize}")
        return (
            register
            if dtype == value.dtype
            else self.emit(f"icmp ne {type} {register}, zeroinitializer")
        )

    def store(self, value: Value) -> None:
        memory, (index, x, mask, *slot), module = value.attr, value.args, self.module
        if memory.kind == "variable":
            self.text.append(
                f"store {self.typed(x, memory in self.wide)}, ptr {self.variable(memory)}"
            )
            return
        is_wide, dtype = value in self.wide, _STORED_BOOL if x.dtype == BOOL else x.dtype
        assert not is_wide or memory.kind == "private" or index in self.wide, "slots collide"
        type, name = module.type(dtype, is_wide), self.name(x, is_wide)
        if dtype != x.dtype:
            name = self.emit(f"zext {self.typed(x, is_wide)} to {type}")
        pointer, is_scattered = self.address(memory, index, slot)
        flag, align = self.typed(mask, is_scattered or mask in self.wide), f"align {dtype.itemsize}"
        pointers = f"<{module.width} x ptr>" if is_scattered else "ptr"
        if not mask.known and is_wide and not is_scattered:
            old = self.emit(f"load {type}, ptr {pointer}, {align}")
            name = self.emit(f"select {flag}, {type} {name}, {type} {old}")
        elif not mask.known:
            # Without AVX-512, a masked scatter is a branch for each slot.
            zeros = f"<{module.width} x i64> zeroinitializer" if is_scattered else "i64 0"
            nowhere = self.emit(f"getelementptr i8, ptr %nowhere, {zeros}")
            pointer = self.emit(f"select {flag}, {pointers} {pointer}, {pointers} {nowhere}")
        if is_scattered:
            intrinsic, rest = self.everywhere("scatter", dtype)
            self.text.append(
                module.call("void", intrinsic, [(type, name), (pointers, pointer), *rest])
            )
        else:
            self.text.append(f"store {type} {name}, ptr {pointer}, {align}")
