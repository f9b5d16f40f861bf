"""Fitting a memory to programmed conductances and their drift."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxanalog._src.fit.files.memory_files import read_memory
from jaxanalog._src.fit.fit_result import Fit, given, resemblance
from jaxanalog._src.fit.intervals import Estimate, rounded
from jaxanalog._src.fit.programmed import (
    level_bins,
    memory_replay,
    memory_screening,
    programming_error,
)
from jaxanalog._src.fit.programmed.drift_law import Drift
from jaxanalog._src.fit.programmed.memory_data import MemoryData
from jaxanalog._src.hardware.memories.measured import Measured

_REMEDIES = {
    "programming": "if the devices are of several kinds or ages fit each apart, or else check"
    " --target-column and the units",
    "drift": "if the devices were written, heated or disturbed on the way fit each part apart, or"
    " else check --time-column and --device-column. Drift that is no power law of time needs a"
    " ja.memories.CustomMemory",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MemoryFit(Fit):
    """The result of `memory`. It prints as a report, and `ja.plot.fit` draws it.

    Attributes:
        memory: The memory. Its `seconds` count from `start`.
        data: What was fitted.
        start: The time of the first reading, in seconds, or 0 if there are no times.
        error: The root-mean-square distance of the readings from `curves`, in microsiemens, which
            the report and the picture give too.
        curves: The memory's mean at each reading, or NaN for one that is left out. That of a
            reading with a time is the mean drift from its device's start.
        notes: What was left out of the fit.
    """

    memory: Measured
    data: MemoryData
    start: float
    error: float
    curves: np.ndarray
    notes: tuple[str, ...] = ()

    @property
    def _table(self) -> tuple[str, Measured]:
        return "memory", self.memory

    def _sections(self) -> list[Any]:
        onset = f"The power law takes hold after {self.memory.onset:.4g} s."
        onsets = [onset] * bool(np.isfinite(self.data.seconds).any())
        return [
            (*self.data.notes, repr(self.data)),
            (*self.notes, *onsets, resemblance(self.error, "µS", "memory")),
        ]


def memory(*data: MemoryData | str | os.PathLike, **options: Any) -> MemoryFit:
    """Fit programming errors to targets, and a power law to each device's drift.

    The measurement is then replayed on the memory, noise included, and a `ValueError` says so if
    the replay is unlike the readings.

    Args:
        data: Files, or one `MemoryData`.
        options: Those of `read_memory`.

    >>> seconds = np.tile([20.0, 200, 2000], 2)
    >>> g = np.repeat([5, 20], 3) * (seconds / 20) ** -0.05
    >>> memory(MemoryData(g, seconds=seconds, devices=[0, 0, 0, 1, 1, 1])).memory.exponent
    (0.05,)
    """
    found = given(MemoryData, read_memory, data, options)
    is_used, notes = memory_screening.screened(found)
    owner, firsts = found._owners(), found._firsts(is_used)
    # Twelve digits remove the last bits that a unit leaves.
    g, targets, seconds = (_tidy(a) for a in (found.conductances, found.targets, found.seconds))
    timed, aimed = (
        np.flatnonzero(np.isfinite(seconds) & is_used),
        firsts[np.isfinite(targets[firsts])],
    )
    settings: dict[str, Any] = {}
    estimates: dict[str, Estimate] = {}

    def keep(name: str, nodes: np.ndarray, tables: level_bins.Tables) -> None:
        settings[name] = list(map(rounded, nodes))
        for column, entries in tables.items():
            settings[column] = [rounded(entry.value) for entry in entries]
            estimates.update(
                {f"{column} at {k:.4g} µS": v for k, v in zip(nodes, entries, strict=True)}
            )

    drift = Drift.of(g[timed], seconds[timed], owner[timed]) if len(timed) else None
    read_noise, written = np.zeros(len(g)), g.copy()
    if drift:
        settings["onset"] = rounded(drift.onset)
        keep("levels", *drift.tables(targets[timed[np.unique(drift.owner, return_index=True)[1]]]))
        read_noise = g * np.interp(g, settings["levels"], settings["read_noise"])
        written[timed] /= drift.kept(
            seconds[timed]
        )  # A device first read late has drifted by then.
    if len(aimed):
        errors = written[aimed] - targets[aimed]
        keep("targets", *programming_error.tables(targets[aimed], errors, read_noise[aimed]))
    ends = (
        (targets[aimed].min(), targets[aimed].max())
        if len(aimed)
        else level_bins.reach(written[firsts])
    )
    g_min = rounded(ends[0]) if ends[0] < 0.9 * ends[1] else 0.0
    result = Measured(g_min=g_min, g_max=rounded(ends[1]), **settings)

    curves = np.full(len(g), np.nan)
    if len(aimed):
        _refuse_any(
            "programming", memory_replay.of_programming(result, targets[aimed], written[aimed])
        )
        offsets = np.interp(targets[aimed], result.targets, result.programming_offset)
        curves[aimed] = targets[aimed] + offsets
    if drift:
        ages, first = seconds[timed] - drift.start, drift.first[drift.owner]
        _refuse_any(
            "drift", memory_replay.of_drift(result, drift.first, drift.owner, ages, g[timed])
        )
        exponents = np.interp(first, result.levels, result.exponent)
        curves[timed] = first * (1 + ages / result.onset) ** -exponents
    start = drift.start if drift else 0.0
    return MemoryFit(
        estimates=estimates,
        caveats=tuple(_caveats(result, bool(len(aimed)), drift, start, seconds[timed])),
        memory=result,
        data=found,
        start=start,
        error=float(np.nanmean((g - curves) ** 2) ** 0.5),
        curves=curves,
        notes=tuple(notes),
    )


def _tidy(values: np.ndarray) -> np.ndarray:
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * 2**40) / 2**40, exponent)


def _refuse_any(part: str, differences: Iterator[str]) -> None:
    if words := next(differences, None):
        raise ValueError(
            f"the fit does not resemble the readings: replayed, {words}; {_REMEDIES[part]}"
        )


def _caveats(
    memory: Measured, has_targets: bool, drift: Drift | None, start: float, seconds: np.ndarray
) -> Iterator[str]:
    if not has_targets:
        yield "Without targets there is no programming error, and the first readings set the range."
    if drift:
        yield f"Drift is measured over {np.ptp(seconds):.3g} s. Later times are extrapolated."
        if start:
            yield f"The memory's seconds count from the first reading, at {start:.10g} s."
        if len(drift.first) < level_bins.LEAST_DEVICES:
            yield f"Under {level_bins.LEAST_DEVICES} devices hardly tell the exponent's spread."
    else:
        yield "Without times there is no drift, and any read noise counts as programming noise."
    for name, nodes in [
        ("programming error", memory.targets * has_targets),
        ("drift", memory.levels * bool(drift)),
    ]:
        if len(nodes) == 1:
            yield f"Too few devices or levels tell how {name} depends on the conductance."
    yield "Errors keep their mean and spread, and are drawn as normal and independent."
