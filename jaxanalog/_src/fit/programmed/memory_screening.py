"""Leaving bad readings, and devices unlike all others, out of a memory's data."""

import numpy as np

from jaxanalog._src.fit import outliers
from jaxanalog._src.fit.programmed import level_bins, programming_error
from jaxanalog._src.fit.programmed.drift_law import Drift
from jaxanalog._src.fit.programmed.memory_data import LEAST_TIMES, MemoryData

_ROUNDS = 4
"""A device can have so many bad readings."""


def screened(data: MemoryData) -> tuple[np.ndarray, list[str]]:
    """Return which readings are fitted, and in words what is left out."""
    g, seconds, owner = data.conductances, data.seconds, data._owners()
    is_used, is_timed, notes = np.ones(len(g), bool), np.isfinite(seconds), []

    def leave_out(rows: np.ndarray, why: str, by_device: bool = False) -> None:
        if len(found := np.flatnonzero(rows & is_used)):
            is_used[found], first = False, found[0]
            count = len(set(owner[found])) if by_device else len(found)
            notes.append(
                f"{'devices' if by_device else 'readings'} left out, {why}: {count:,}, from"
                f" {g[first]:.4g} µS" + f" at {seconds[first]:.6g} s" * int(is_timed[first])
            )

    if is_timed.any():
        if (is_low := is_timed & (g <= 0)).sum() > outliers.allowed(is_timed.sum()):
            raise ValueError(
                f"conductances has {is_low.sum():,} readings of 0 or less, down to {g.min():g}, and"
                " a power law of time needs values above 0; check their offset, or leave those"
                " devices out"
            )
        leave_out(is_low, "as not above 0")
        too_few = f"with under {LEAST_TIMES} times"
        leave_out(_short(seconds, owner, is_used & is_timed), too_few, True)
        is_spike = np.zeros(len(g), bool)
        for _ in range(_ROUNDS):
            rows = is_used & is_timed & ~is_spike
            rows &= ~_short(seconds, owner, rows, is_strict=False)
            if (
                not rows.any()
                or not (found := Drift.of(g[rows], seconds[rows], owner[rows]).spikes()).any()
            ):
                break
            is_spike[np.flatnonzero(rows)[found]] = True
        leave_out(is_spike, "as far from their device's others")
        leave_out(_short(seconds, owner, is_used & is_timed), too_few, True)
    rows = data._firsts(is_used)
    if len(aimed := rows[np.isfinite(data.targets[rows])]):
        strays = aimed[
            programming_error.strays(data.targets[aimed], g[aimed] - data.targets[aimed])
        ]
        leave_out(np.isin(owner, owner[strays]), "as far from all others of their target", True)
    else:
        strays = rows[g[rows] > 1.2 * level_bins.reach(g[rows])[1]]
        leave_out(np.isin(owner, owner[strays]), "as far above all others", True)
    return is_used, notes


def _short(
    seconds: np.ndarray, owner: np.ndarray, rows: np.ndarray, is_strict: bool = True
) -> np.ndarray:
    """Return which of some rows are of a device with too few times. Refuse many such devices."""
    order = np.flatnonzero(rows)[np.lexsort((seconds[rows], owner[rows]))]
    is_new = (np.diff(owner[order], prepend=-1) != 0) | (np.diff(seconds[order], prepend=-1) != 0)
    counts = np.bincount(owner[order[is_new]], minlength=owner.max() + 1)
    short, devices = ((counts > 0) & (counts < LEAST_TIMES)).sum(), (counts > 0).sum()
    if is_strict and (short == devices or short > max(1, devices // 10)):
        raise ValueError(
            f"seconds has under {LEAST_TIMES} times for {short:,} of the {devices:,} devices; read"
            f" each at {LEAST_TIMES} times or more, or check --device-column"
        )
    return rows & (counts[owner] < LEAST_TIMES)
