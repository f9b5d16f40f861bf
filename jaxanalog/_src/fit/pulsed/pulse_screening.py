"""Leaving bad readings, and devices unlike all others, out of pulse data."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from jaxanalog._src.fit import outliers
from jaxanalog._src.fit.files import pulse_directions
from jaxanalog._src.fit.files.column_roles import groups
from jaxanalog._src.fit.pulsed.pulse_data import LEAST_READINGS, PulseData

_LEAST_DEVICES = 5


def screened(data: PulseData) -> tuple[PulseData, set[Hashable], list[str]]:
    """Return the data with NaN for bad readings, the labels of stray devices, and both in words."""
    readings = list(map(outliers.without_spikes, data.readings, data.directions))
    devices = groups(list(data.devices or ()))
    for own in devices:
        _drop_lone_start([readings[i] for i in own], [data.directions[i] for i in own])
    notes = []
    bad = [
        np.flatnonzero(np.isnan(a) != np.isnan(b))
        for a, b in zip(readings, data.readings, strict=True)
    ]
    if count := sum(map(len, bad)):
        trace = next(i for i, own in enumerate(bad) if len(own))
        notes.append(
            f"readings left out, as far from all around them: {count:,}, from reading"
            f" {bad[trace][0] + 1} of trace {trace + 1}, which is"
            f" {data.readings[trace][bad[trace][0]]:.4g}"
        )
    strays = _stray_devices(readings, data.directions, devices)
    if strays:
        notes.append(
            f"devices left out, as their range is unlike all others: {len(strays):,}, from that of"
            f" trace {strays[0][0] + 1}"
        )
    labels = {(data.devices or ())[own[0]] for own in strays}
    return dataclasses.replace(data, readings=readings), labels, notes


def _drop_lone_start(readings: list[np.ndarray], ways: list[np.ndarray]) -> None:
    """Blank a device's first reading if it lies far beyond where later pulses bring it back to.

    That is its state as made or formed, which training never meets again.
    """
    values = np.concatenate(readings)
    known = np.flatnonzero(~np.isnan(values))
    if len(known) <= LEAST_READINGS or np.isfinite(readings[0]).sum() < 3:
        return
    first, rest = values[known[0]], values[known[1:]]
    way = 1 if first > rest.max() else -1
    gap = way * first - (way * rest).max()
    pulses = np.concatenate([own[1:] for own in ways])
    goes_back = 2 * (pulses == way).sum() >= (pulses == -way).sum()
    if gap > np.ptp(rest) and goes_back and not pulse_directions.is_flat(rest):
        readings[0][known[0]] = np.nan


def _stray_devices(
    readings: list[np.ndarray], ways: tuple[np.ndarray, ...], devices: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the few moving devices whose readings end far beyond those of all others."""
    if len(devices) < _LEAST_DEVICES:
        return []
    moving = [
        own for own in devices if not pulse_directions.are_flat((readings[i], ways[i]) for i in own)
    ]
    if len(moving) < _LEAST_DEVICES:
        return []
    ends = np.array(
        [np.nanquantile(np.concatenate([readings[i] for i in own]), [0, 1]) for own in moving]
    )
    usual = np.median(ends, 0)
    distances = np.abs(ends - usual)
    is_far = (distances > np.maximum(10 * np.median(distances, 0), np.ptp(usual))).any(1)
    if is_far.sum() > max(1, len(moving) // 20):
        return []
    return [own for own, one in zip(moving, is_far, strict=True) if one]
