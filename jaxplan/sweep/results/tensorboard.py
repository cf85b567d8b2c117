"""What loops record, written as TensorBoard's event files while a sweep runs."""

import os
import re
import struct
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.store.files.failures import reporting
from jaxplan.sweep.results.cells import flatten
from jaxplan.sweep.results.summary import brief

_MOST_ITEMS = 16
"""A record of more numbers than this is written as its least, mean and greatest."""
_NAME_BYTES = 160
"""With a trial's id, this keeps a folder's name under the usual limit of 255 bytes."""
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')


class TensorBoard:
    """An `on_record` function that writes to `folder/tensorboard`, a TensorBoard run per trial.

    tensorboardX's `SummaryWriter` keeps a thread and an open file for each run, and cannot append.
    So this uses only its messages and checksums, and opens a trial's file for each segment.

    Args:
        folder: the sweep's folder.
        varying: the dotted names of the parameters that name a run, before the trial's id.

    Raises:
        ConfigError: if tensorboardX is not installed.
    """

    def __init__(self, folder: str | os.PathLike[str], varying: Collection[str] = ()) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ConfigError(
                "writing for TensorBoard needs tensorboardX, which is not installed.",
                "Install jaxplan[tensorboard].",
            ) from error
        self._folder, self._varying = Path(folder) / "tensorboard", varying
        # No two writers share a file. TensorBoard reads a run's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.urandom(4).hex()}"
        # A resumed trial keeps its run, even if other parameters vary now.
        self._runs = {run.name.rpartition(" ")[2]: run.name for run in self._folder.glob("*")}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing is open between segments."""

    def __call__(
        self, trial_id: str, params: dict[str, Any], loop: str, records: Mapping[str, Any]
    ) -> None:
        """Append a segment's records to the trial's file, with their passes as steps."""
        if not (data := b"".join(map(_framed, _events(loop, records)))):
            return
        run = self._folder / (self._runs.get(trial_id) or self._run_name(trial_id, params))
        with self._lock, reporting(self._folder.parent):
            run.mkdir(parents=True, exist_ok=True)
            with (run / self._file).open("ab") as file:
                file.write(data)

    def _run_name(self, trial_id: str, params: dict[str, Any]) -> str:
        pairs = (f"{k}={brief(value, 4)}" for k, value in flatten(params) if k in self._varying)
        text = _NOT_IN_FILE_NAMES.sub("_", ",".join(pairs))
        text = text.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
        return f"{text} {trial_id}".lstrip(". ")


def _events(loop: str, records: Mapping[str, Any]) -> Iterator[bytes]:
    """An event for each pass.

    There is no event for the file's version. Without one, TensorBoard drops a curve's old points
    when its steps go back, as they do when a trial starts afresh.
    """
    from tensorboardX.proto.event_pb2 import Event

    columns = {
        tag: column.tolist()
        for name, values in records.items()
        if name != "pass"
        for tag, column in _scalars(loop if name == "record" else f"{loop}/{name}", values)
    }
    now = time.time()
    for step, *row in zip(np.asarray(records["pass"]).tolist(), *columns.values(), strict=True):
        values = [{"tag": tag, "simple_value": x} for tag, x in zip(columns, row, strict=True)]
        if values:
            yield Event(wall_time=now, step=step, summary={"value": values}).SerializeToString()


def _scalars(tag: str, values: Any) -> list[tuple[str, np.ndarray]]:
    """A column as curves of real numbers. PRNG keys and text have none."""
    values = values if hasattr(values, "dtype") else np.asarray(values)
    if not any(jax.dtypes.issubdtype(values.dtype, kind) for kind in (np.number, np.bool_)):
        return []
    if np.iscomplexobj(values):
        return _scalars(f"{tag}/real", values.real) + _scalars(f"{tag}/imag", values.imag)
    values, axes = np.asarray(values, float), tuple(range(1, values.ndim))
    if np.prod(values.shape[1:]) <= _MOST_ITEMS:
        indices = np.ndindex(values.shape[1:])
        return [(tag + "".join(f"/{i}" for i in at), values[:, *at]) for at in indices]
    with np.errstate(all="ignore"):
        return [(f"{tag}/{how}", getattr(values, how)(axes)) for how in ("min", "mean", "max")]


def _framed(event: bytes) -> bytes:
    """As a TFRecord: the length and then the data, each followed by its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
