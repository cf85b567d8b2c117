"""Pure nodes as a JAX function: finding or tracing its executable, and reading its faults."""

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.blindness import is_blind
from jaxplan.core.errors import JaxplanError
from jaxplan.core.identity.reads import Reads, States, note_reads, watching
from jaxplan.core.lru import LRU
from jaxplan.core.settings import current_backend, current_numerics
from jaxplan.core.status import Unfinished
from jaxplan.core.values import PyTree, Skeleton, split
from jaxplan.graph import nodes
from jaxplan.graph.semantics import rules
from jaxplan.lowering.cache import CACHE, Executable, FlatJit, Signature
from jaxplan.lowering.guard import guard
from jaxplan.lowering.lifted import LITERALS, Data, Lifted
from jaxplan.lowering.report import Fault, Report
from jaxplan.lowering.saved.loop import SavedLoop
from jaxplan.lowering.saved.marking import LOOPS_OF_A_BATCH, LOOPS_OF_A_LANE, LoopMarker
from jaxplan.lowering.saved.pieces import Drive, Pieces, is_cut, unwrapped
from jaxplan.lowering.structure import Structure
from jaxplan.lowering.traces import trace_digest
from jaxplan.lowering.tracing.frame import Findings, Frame, RegionScope
from jaxplan.lowering.tracing.walk import walk
from jaxplan.plan import ExecutionPlan

RECENT_CALLS = 32
"""For how many kinds of call a function remembers its executable, without tracing again."""


class Arguments(NamedTuple):
    """A call of a region. Python and NumPy numbers in it must be strongly typed already."""

    leaves: Arrays
    seed: Any
    position: tuple[Any, ...]
    lane: Any = None
    """For a region with saved loops: a number, which has to differ between lanes."""


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """A region's executable for one signature, with the region's own numbers."""

    region: "RegionFunction"
    executable: Executable
    data: Data
    reads: States = field(default_factory=dict)
    """The files that its kernels opened as they were traced."""

    def run(self, arguments: Arguments) -> tuple[Arrays, Report]:
        """The data leaves of the results, and what went wrong. Nothing is raised."""
        return self.executable.function(self.data, *arguments)

    def checked(self, outs: Arrays, report: Report) -> list[Any]:
        """The results, unless there was a fault."""
        if report.fault is not None or report.capped:
            outs = guard(report, outs, self._react)
        return self.executable.results.fill(outs)

    def run_saved(
        self, arguments: Arguments, drive: Drive, cuts_long_loops: bool = False
    ) -> tuple[Arrays, Report]:
        """As `run`, but `drive` takes each saved loop through its passes.

        With `cuts_long_loops`, it also gets the top-level loops that may be long.
        """
        function, args = self.executable.function, (self.data, *arguments)

        def cut() -> Callable[..., Any]:
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
            if cuts_long_loops:
                closed = LoopMarker().marked(closed, (*LOOPS_OF_A_LANE, *LOOPS_OF_A_BATCH))
            if is_cut(closed):
                return Pieces(closed, jax.tree.structure(shapes))
            return lambda _, *args: function(*args)

        return self.executable.variants.get_or_make((Pieces, cuts_long_loops), cut)(drive, *args)

    def name_of(self, loop: SavedLoop) -> str:
        return self.region.node_at(loop.site).id if loop.save_every else loop.name

    def is_blind(self, arguments: Arguments) -> bool:
        """Whether the function's one result is a flag that was made by comparing a NaN."""
        function, args = self.executable.function, (self.data, *arguments)

        def make_check() -> Callable[..., object]:
            check = jax.jit(partial(is_blind, lambda *args: function(*args)[0][0]))
            return check if check.eval_shape(*args) is not None else lambda *_: False

        return bool(self.executable.variants.get_or_make(is_blind, make_check)(*args))

    def on_host(
        self, outs: Arrays, report: Report, pass_number: int, row: int
    ) -> tuple[list[PyTree], list[Unfinished]]:
        """The results of a run by the shell, and its unfinished loops. A fault is raised.

        `pass_number` and `row` are those of the shell's constructs around it, as in `Fault`.
        """
        if report.fault is not None and (fault := Fault(*np.asarray(report.fault).tolist())).site:
            where = {"pass_number": fault.pass_number or pass_number, "row": fault.row or row}
            raise self.explain(fault._replace(**where))
        unfinished = [self.unfinished(site, n) for site, n in report.capped.items() if n]
        return self.executable.results.fill(outs), unfinished

    def _react(self, report: Report) -> None:
        """Raise the fault of the first lane that has one, or else give the warnings."""
        if report.fault is not None and (sites := report.fault[..., 0]).any():
            lane = tuple(map(int, np.argwhere(sites)[0]))
            lanes = int((sites == sites[lane]).sum()), sites.size
            raise self.explain(Fault(*report.fault[lane].tolist()), lane, lanes)
        for site, counts in report.capped.items():
            if counts.any():
                rows = self.executable.findings.rows.get(site, 1 if counts.ndim else None)
                share = None if rows is None else (int(counts.sum()), rows * counts.size)
                rules.warn_of([self._unfinished(site, share)])

    def _unfinished(self, site: int, rows: tuple[int, int] | None) -> Unfinished:
        node = self.region.node_at(site)
        return Unfinished(node.id, rows, getattr(node, "on_cap", None) == "warn")

    def unfinished(self, site: int, count: int) -> Unfinished:
        """The loop at `site`, which a report has `count` for."""
        rows = self.executable.findings.rows.get(site)
        return self._unfinished(site, None if rows is None else (int(count), rows))

    def by_lane(self, report: Report) -> tuple[dict[int, JaxplanError], dict[int, tuple[str, ...]]]:
        """From a report with lanes: the error of each that has one, and its unfinished loops."""
        errors: dict[int, JaxplanError] = {}
        if report.fault is not None:
            faults = np.asarray(report.fault)
            for lane in np.flatnonzero(faults[:, 0]).tolist():
                errors[lane] = self.explain(Fault(*faults[lane].tolist()))
        capped: dict[int, tuple[str, ...]] = {}
        for site, counts in report.capped.items():
            counts = np.asarray(counts)
            for lane in np.flatnonzero(counts).tolist():
                capped[lane] = (*capped.get(lane, ()), self.unfinished(site, counts[lane]))
            if counts.any():
                rules.warn_of([self._unfinished(site, None)])
        return errors, capped

    def explain(
        self, fault: Fault, lane: tuple[int, ...] = (), lanes: tuple[int, int] | None = None
    ) -> JaxplanError:
        """`lanes`: how many of how many have a fault at the same node."""
        node, findings = self.region.node_at(fault.site), self.executable.findings
        place = describe_place(fault.pass_number, fault.row, lane)
        if fault.site in findings.rows and not isinstance(node, nodes.Index | nodes.Branch):
            place += f", in {fault.rows:,} of the {findings.rows[fault.site]:,} rows of its map"
        if lane and lanes:
            place += f", in {lanes[0]:,} of {lanes[1]:,} lanes"
        if isinstance(node, nodes.Index):
            return rules.outside_axis(node.id, fault.detail, fault.cause, place)
        if not isinstance(node, nodes.Branch):
            return rules.unfinished(node.id, fault.cause, fault.detail, place)
        kind = findings.selectors[fault.site]
        selector = kind if isinstance(kind, str) else kind(fault.detail)
        return rules.no_arm(node.id, node.labels, selector, place)


def describe_place(pass_number: int, row: int, lane: tuple[int, ...] = ()) -> str:
    """Where a fault happened, for its message. `pass_number` and `row` are as in `Fault`."""
    places = [f"pass {pass_number - 1}"] * (pass_number > 0)
    places += [f"lane {row - 1} of its map"] * (row > 0)
    places += [f"lane {lane[0] if len(lane) == 1 else lane}"] if lane else []
    return f" (in {', '.join(places)})" if places else ""


class RegionFunction:
    """`body`, in the order of `plan`, as a function of the outside values whose ids are `inputs`.

    With `reports_caps`, its report also has the unfinished loops whose status is used. If it has
    `saved` loops, given by id, its function can only be run as `Pieces`.
    """

    def __init__(
        self,
        body: nodes.Body,
        plan: ExecutionPlan,
        inputs: Sequence[str],
        reports_caps: bool = False,
        saved: Collection[str] = (),
    ) -> None:
        self.lifted = Lifted(body, inputs)
        self.structure = Structure(self.lifted)
        self._plan, self._reports_caps = plan, reports_caps
        self._saved = frozenset(saved)
        self._data: dict[bool, Data] = {}
        self._remembered: LRU[Hashable, Prepared] = LRU(RECENT_CALLS)

    def node_at(self, site: int) -> nodes.Node:
        return self.lifted.nodes[site - 1]

    def prepare(
        self, values: Sequence[Any], seed: Any, position: Sequence[Any] = (), named: bool = False
    ) -> tuple[Prepared, Arguments]:
        """Find or trace the executable for these values.

        Args:
            position: the enclosing passes and rows, as int32 arrays, for keys.
            named: share no executable with a graph that has other ids. That is implied under a
                transformation, where ids reach the caller's profiles and errors.
        """
        leaves, skeleton = split(list(values))
        has_keys = bool(self.lifted.keys)
        lane = np.int32(0) if self._saved else None
        arguments = Arguments(leaves, seed if has_keys else None, tuple(position) * has_keys, lane)
        flat = jax.tree.leaves(arguments)
        named = named or any(isinstance(x, jax.core.Tracer) for x in flat)
        backend = current_backend()
        settings = (jax.enable_x64.value, current_numerics(), backend, skeleton)
        call = (*settings, *map(jax.typeof, flat))
        if (prepared := self._recall(call, named)) is not None:
            CACHE.hits += 1
            note_reads(prepared.reads)
            return prepared, arguments

        if jax.enable_x64.value not in self._data:
            self._data[jax.enable_x64.value] = self.lifted.pack()
        data = self._data[jax.enable_x64.value]
        types = [jax.typeof(x) for x in (*data.arrays, *flat)]
        names = (tuple(node.id for node in self.lifted.nodes), self._plan) if named else None
        signature = Signature(
            self.structure.key(),
            jax.enable_x64.value,
            (self._reports_caps, bool(self._saved), names),
            skeleton,
            tuple((t.dtype, t.weak_type) for t in types),
            tuple(t.shape for t in types),
            backend,
        )
        with watching(reads := Reads()):
            executable = CACHE.get(
                signature, self.lifted.ranges, lambda: self._trace(signature, data, arguments)
            )
        prepared = Prepared(self, executable, data, reads.found())
        other = self._remembered.get((call, not named))
        if other and other.executable.digest != executable.digest:
            prepared = other  # As in `_recall`, after an edit to a file that a kernel reads.
        note_reads(prepared.reads)
        return self._remembered.put((call, named), prepared), arguments

    def _recall(self, call: Hashable, named: bool) -> Prepared | None:
        """A value and its gradient must agree, even if a captured value is edited between them."""
        if (prepared := self._remembered.get((call, named))) is not None:
            return prepared
        other = self._remembered.get((call, not named))
        return other if other and not other.executable.unchanged() else None

    def _trace(self, signature: Signature, data: Data, arguments: Arguments) -> Executable:
        structure, code, skeleton = self.structure, signature.structure, signature.static_values
        lifted, reports_caps, findings = self.lifted, self._reports_caps, Findings()
        plan, saved = self._plan, self._saved
        result_skeleton: list[Skeleton] = []

        def region(
            data: Data, leaves: Arrays, seed: Any, position: Any, lane: Any = None
        ) -> tuple[Arrays, Report]:
            scope = RegionScope(
                walk=walk,
                nodes={node.id: node for node in lifted.nodes},
                sites={node.id: site for site, node in enumerate(lifted.nodes, 1)},
                first_range=lifted.first_range,
                starts=data.starts,
                salts={id: data.salts[i] for i, id in enumerate(lifted.keys)},
                seed=seed,
                reports_caps=reports_caps,
                findings=findings,
                saved=saved,
                lane=lane,
                code=code.digest,
            )
            values = dict(zip(lifted.inputs, skeleton.fill(leaves), strict=True))
            frame = Frame(scope, ChainMap(values | {LITERALS: lifted.unpack(data)}), position)
            outs, results = split(frame.evaluate(lifted.body, plan))
            result_skeleton[:] = [results]
            return outs, frame.report

        def unchanged() -> bool:
            return structure.key() == code

        if saved:
            replay = unwrapped(region, data, *arguments)
            digest = trace_digest(jax.make_jaxpr(replay)(data, *arguments))
            return Executable(replay, result_skeleton[0], findings, unchanged, None, digest)
        function = FlatJit(region, unchanged, data, *arguments)
        digest = trace_digest(function.flat.trace(*jax.tree.leaves((data, *arguments))).jaxpr)
        return Executable(function, result_skeleton[0], findings, unchanged, function.jaxpr, digest)
