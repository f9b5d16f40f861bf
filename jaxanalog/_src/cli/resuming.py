"""A run's checkpoints, and what must be the same for it to go on from one."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from jaxanalog import checkpoint
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import processes
from jaxanalog._src.cli import config_file
from jaxanalog._src.cli.datasets import Dataset
from jaxanalog._src.cli.experiment import Experiment
from jaxanalog._src.cli.training import Comparison, Progress
from jaxanalog._src.storage import config_tables
from jaxanalog._src.storage.checkpoint import folders

_KEPT = 2
_AFRESH = "or start a new run without --resume"
_CHECKED_BY_SUM = ("data.folder", "data.pixels")
"""Settings that may change, if they give the same data."""


def check_unchanged(old: Experiment, new: Experiment) -> None:
    """Refuse another config than the one that a run began with, but for the data's settings."""
    was, now = (config_tables.flat(config_file.tables_of(one)) for one in (old, new))
    for name in was | now:
        if name not in _CHECKED_BY_SUM and was.get(name) != now.get(name):
            raise ValueError(
                f"{name} is {now.get(name, 'none')!r}, but the run began with"
                f" {was.get(name, 'none')!r}; resume it unchanged, {_AFRESH}"
            )


def checksum(data: Dataset) -> int:
    """Return a number that changes with any example."""
    total = 0
    for array in (*data.train, *data.test):
        total = zlib.crc32(
            np.ascontiguousarray(array).data, zlib.crc32(repr(array.shape).encode(), total)
        )
    return total


def checksum_at_start(run: Path) -> int | None:
    """Return the checksum of a run's data, if it has a whole checkpoint."""
    folder = folders.as_path(run / "checkpoints")
    for step in checkpoint.steps(folder):
        with contextlib.suppress(folders.DamagedError):
            saved = folders.verified(folders.of_step(folder, step))
            return (
                found
                if isinstance(found := saved.index_file["metadata"].get("data"), int)
                else None
            )
    return None


def check_same_everywhere(experiment: Experiment, data_checksum: int) -> None:
    """Refuse processes that were given different configs, or different data."""
    text = config_file.dumps(experiment.replace(dict.fromkeys(_CHECKED_BY_SUM)))
    sums = [zlib.crc32(text.encode()) >> 1, data_checksum >> 1]
    most = processes.largest(*sums, *(-total for total in sums))
    for name, high, low in zip(("configs", "data"), most[:2], most[2:], strict=True):
        if high != -low:
            raise processes.shared(
                ValueError(f"the processes have different {name}; give each the same")
            )


class Checkpoints:
    """The checkpoints of a run. Their model is the analog network, or without one its twin."""

    def __init__(
        self, run: Path, experiment: Experiment, data_checksum: int, comparison: Comparison
    ) -> None:
        self._folder, self._comparison = folders.as_destination(run / "checkpoints"), comparison
        self._experiment, self._data_checksum, self._step = experiment, data_checksum, 0

    def _parts(self) -> tuple[PyTree, PyTree, PyTree]:
        (model, optimizer, key), *twin = (one.parts for one in self._comparison.learners.values())
        return model, optimizer, {"key": key, "twin": twin}

    def save(self) -> None:
        """Save the run, unless it has taken no step since it was saved or restored."""
        progress, (model, optimizer, extra) = self._comparison.progress, self._parts()
        if progress.step > self._step:
            metadata = {
                "config": config_file.dumps(self._experiment),
                "data": self._data_checksum,
                "progress": dataclasses.asdict(progress),
            }
            checkpoint.save(
                self._folder,
                model,
                optimizer,
                step=progress.step,
                extra=extra,
                metadata=metadata,
                keep=_KEPT,
            )
            self._step = progress.step

    def restore(self, say: Callable[[str], None]) -> None:
        """Go back to the last whole checkpoint, if there is one."""
        step = processes.on_first(lambda: self._last_whole(say))
        if step is None:
            say("There is no checkpoint yet, so the run starts from its first step.")
            return
        model, optimizer, extra = self._parts()
        custom = config_file.code_of(self._experiment)
        try:
            loaded = checkpoint.load(
                self._folder, model, optimizer, step=step, extra=extra, custom=custom
            )
        except ValueError as error:
            difference, choice, _ = str(error).partition("; pass hardware=")
            if not choice:
                raise
            message = f"{difference}; restore the code that the run began with, {_AFRESH}"
            raise ValueError(message) from None
        parts = [(loaded.model, loaded.optimizer, loaded.extra["key"]), *loaded.extra["twin"]]
        for learner, loaded_parts in zip(self._comparison.learners.values(), parts, strict=True):
            learner.parts = loaded_parts
        self._comparison.progress, self._step = Progress(**loaded.metadata["progress"]), step
        say(f"Resuming after step {step:,} of {self._comparison.steps:,}.")

    def _last_whole(self, say: Callable[[str], None]) -> int | None:
        """Return the step of the last whole checkpoint, and set later, damaged ones aside."""
        damaged: dict[Path, Exception] = {}
        for step in reversed(checkpoint.steps(self._folder)):
            try:
                saved = folders.verified(path := folders.of_step(self._folder, step))
            except folders.DamagedError as error:
                damaged[path] = error
                continue
            self._check(path, saved.index_file["metadata"])
            for path, fault in damaged.items():
                say(f"{fault}, so that checkpoint is set aside as {folders.set_aside(path).name}.")
            return step
        for fault in damaged.values():
            raise ValueError(
                f"{fault}, and no earlier checkpoint is whole; copy it again, {_AFRESH}"
            )
        return None

    def _check(self, path: Path, metadata: Mapping[str, object]) -> None:
        """Refuse a checkpoint of another config or other data."""
        if not metadata.keys() >= {"config", "data", "progress"}:
            raise ValueError(f"{path} was not saved by jaxanalog run; move it away, {_AFRESH}")
        check_unchanged(
            config_file.loads(str(metadata["config"]), path, self._experiment), self._experiment
        )
        if metadata["data"] != self._data_checksum:
            raise ValueError(
                "the data have changed since the run began; use the same, with the same"
                f" data.pixels, {_AFRESH}"
            )
