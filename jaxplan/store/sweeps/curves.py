"""What a trial's loops have recorded, in whichever part of the folder has the most of it."""

from pathlib import Path
from typing import Any

from jaxplan.store import checkpoints
from jaxplan.store.checkpoints import Records
from jaxplan.store.database import Store
from jaxplan.store.sweeps.folder import SweepFolder
from jaxplan.store.sweeps.parts import version_of


class CurveReader:
    """Reads curves as they are now. It keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._folder: SweepFolder | None = None
        self._owners: dict[Path, tuple[object, set[str]]] = {}
        """For each part, its version and the runs that had records in it then."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CurveReader, (self._path,)

    def curves(self, id: str, lanes: list[tuple[str, int]]) -> dict[str, Records]:
        """The records of a trial, and of its `lanes` in batches that keep their own."""
        folder = self._folder = self._folder or SweepFolder(self._path)

        def read(part: Store) -> list[dict[str, Records]]:
            of_lanes = (checkpoints.lane_curves(part, batch, lane) for batch, lane in lanes)
            return [checkpoints.curves(part, id), *of_lanes]

        longest: dict[str, Records] = {}
        owners = {id, *(batch for batch, _ in lanes)}
        for part in folder.parts:
            if owners.isdisjoint(self._owners_in(part)) or folder.is_erased(part, id):
                continue
            for loop, records in (item for loops in part.read(read) for item in loops.items()):
                if loop not in longest or len(records["pass"]) > len(longest[loop]["pass"]):
                    longest[loop] = records
        return longest

    def _owners_in(self, part: Store) -> set[str]:
        version = version_of(part)
        if self._owners.get(part.folder, (None,))[0] != version:
            select = "SELECT DISTINCT run FROM records"
            rows = part.query(select) if part.has_table("records") else []
            self._owners[part.folder] = version, {run for (run,) in rows}
        return self._owners[part.folder][1]
