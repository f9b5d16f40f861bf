"""The devices that one family's curves can stand for, each with its caveats and its replay."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxanalog._src.fit import device_replay, measured_steps
from jaxanalog._src.fit.curves import Curves
from jaxanalog._src.fit.device_replay import Difference
from jaxanalog._src.fit.fit_result import Estimate
from jaxanalog._src.fit.noise_split import Noise, Residuals
from jaxanalog._src.fit.quantities import Quantities, bootstrap, unbiased
from jaxanalog._src.fit.ramps import DIRECTIONS, Ramps
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.step_table import StepTable

_NOISY, _OVERSTATED = 0.25, 4
"""A cycle noise above `_NOISY` is rejected if it is `_OVERSTATED` times the large steps'."""
_MOST_NOISE = 100
"""Beyond this cycle noise, a table's digits would lose the mean step."""


class Candidate(NamedTuple):
    """A fitted device, with the verdict of its replay.

    Attributes:
        device: The device.
        estimates: The device's quantities by name.
        caveats: What the data cannot tell of those quantities.
        curves: The mean response of each measured device, `[ramps, pulses]`.
        difference: How the replay is unlike the readings, or None if it resembles them.
    """

    device: Device
    estimates: dict[str, Estimate]
    caveats: list[str]
    curves: np.ndarray
    difference: Difference | None


def candidates(curves: Curves, unit: str, table: bool, write_noise: bool) -> Iterator[Candidate]:
    """Yield the family's device, and then a table of its steps with a noise for each direction.

    With `table`, yield the table of the measured steps alone.
    """
    ramps, residuals = curves.ramps, Residuals(curves)
    unreached, abrupt = _unreached_bounds(residuals), _abrupt_directions(residuals)
    repeats = bootstrap(residuals, unreached)
    curves.best = unbiased(curves, repeats)
    noise, quantities = repeats.noise, Quantities(curves, repeats, unit)
    estimates, fitted = dict(quantities.estimates), quantities.device(write_noise)
    for name in unreached:
        bound = estimates[name]
        is_high = name == "high"
        estimates[name] = (
            bound._replace(high=np.inf) if is_high else bound._replace(low=ramps.lowest)
        )
    for name in abrupt:
        step = estimates[f"step_{name}"]
        low = min(step.low, 0.8 * curves.family.full_step)
        estimates[f"step_{name}"] = step._replace(low=low, high=np.inf)
    caveats = [
        *_caveats_of_steps(abrupt),
        *_caveats_of_ramps(ramps),
        *_caveats_of_bounds(unreached, quantities.far),
    ]
    read = noise.interval("read")[0]

    def checked(device: Device, estimates: dict[str, Estimate]) -> Candidate:
        is_table = isinstance(device, StepTable)
        mean = device_replay.mean_response(device, curves) if is_table else curves.achievable()
        replay = device_replay.replay(device, ramps, mean[:, 0], quantities.frame)
        reads = read * residuals.profile * (not write_noise)
        difference = device_replay.difference(ramps, mean, replay, reads, noise.spacing)
        doubts = _caveats_of_noise(noise, estimates, quantities.half, write_noise)
        return Candidate(device, estimates, [*caveats, *doubts], mean, difference)

    def as_table(device: StepTable, estimates: dict[str, Estimate]) -> Candidate:
        variations = quantities.variations(of_table=True)
        return checked(measured_steps.varied(device, variations), estimates | variations)

    if table:
        if noise.spacing > 1:
            raise ValueError(
                "table would keep noise that lingers and then goes as if it built up; leave it out"
            )
        yield as_table(measured_steps.measured(curves, fitted, read), estimates)
        return
    directions = {name: DIRECTIONS[name] for name in ramps.direction_names}
    of_large_steps = {
        name: residuals.of_large_steps(noise, direction) for name, direction in directions.items()
    }
    cycle = noise.interval("cycle")[0]
    first = checked(fitted, estimates)
    for name, size in of_large_steps.items():
        if not first.difference and size and cycle > max(_NOISY, _OVERSTATED * size[0]):
            words = (
                f"scatters its large {name} steps by {cycle:.0%}, for {size[0]:.0%} in the readings"
            )
            first = first._replace(difference=Difference("noise", words))
    yield first
    if first.difference and first.difference.kind == "path":
        return
    sizes = {
        name: of_large_steps[name]
        or residuals.noise(repeats.near_bound, direction, (noise.kind,)).interval("cycle")
        for name, direction in directions.items()
    }
    share = estimates["cycle_noise"].unit
    estimates = {name: value for name, value in estimates.items() if name != "cycle_noise"}
    estimates |= {f"cycle_noise_{name}": Estimate(*size, share) for name, size in sizes.items()}
    values = {name: size[0] for name, size in sizes.items()}
    if max(values.values()) < _MOST_NOISE:
        yield as_table(measured_steps.of_family(curves, fitted, noise.kind, values), estimates)


def _unreached_bounds(residuals: Residuals) -> list[str]:
    """Return the hard bounds that the devices were not seen to stop at."""
    curves, found = residuals.curves, []
    for name, direction, side in [("low", "down", -1), ("high", "up", 1)]:
        is_hard = not curves.family.has_soft_bounds or direction not in curves.ramps.direction_names
        is_towards = (curves.ramps.directions == side) & curves.ramps.is_read
        stopped = residuals.is_stopped & is_towards & (side * residuals.states > 0.99)
        if is_hard and stopped.sum() < max(3 * curves.ramps.devices, is_towards.any(1).sum()):
            found.append(name)
    return found


def _abrupt_directions(residuals: Residuals) -> list[str]:
    """Return the directions in which one pulse nearly always reaches the bound."""
    directions, states = residuals.curves.ramps.directions, residuals.states
    found = []
    for name, direction in DIRECTIONS.items():
        moved = (directions == direction) & (direction * np.roll(states, 1, 1) < 0.9)
        if moved.any() and (direction * states[moved] > 0.95).mean() > 0.9:
            found.append(name)
    return found


def _caveats_of_steps(abrupt: list[str]) -> Iterator[str]:
    """Yield a sentence for each direction whose step the readings do not show."""
    for name in abrupt:
        yield f"One {name} pulse reaches the bound, so its step may be any larger one."


def _caveats_of_ramps(ramps: Ramps) -> Iterator[str]:
    """Yield a sentence for each gap in what was measured."""
    if ramps.left_out:
        yield (
            f"The fit used an even sample of {len(ramps.owner):,} ramps, of {ramps.devices:,}"
            f" devices, and left {ramps.left_out:,} more out for their size."
        )
    if len(ramps.direction_names) == 1:
        yield (
            f"All pulses go {ramps.direction_names[0]}. The other direction is its mirror image,"
            " so the device's symmetry, on which training depends most, is assumed and not"
            " measured."
        )
    if ramps.devices == 1:
        yield (
            "One device tells nothing of the variation between devices, so the result has none. If"
            " the traces are of several, give --device-per or --device-column."
        )
    elif ramps.devices < 10:
        yield f"{ramps.devices} devices tell their variation only roughly."
    if ramps.flat:
        yield f"No pulse moved {ramps.flat} of the devices. They count as stuck."


def _caveats_of_bounds(unreached: list[str], far: list[str]) -> Iterator[str]:
    """Yield a sentence for each bound that the readings do not show."""
    for name in ("low", "high"):
        if name in far:
            yield (
                f"The {name} bound is extrapolated far beyond the readings, so their end, and not"
                f" the bound, is the weight {1 if name == 'high' else -1}."
            )
        elif name in unreached:
            yield (
                f"No ramp stops at the {name} bound: it is put where the readings end, and may lie"
                " further."
            )


def _caveats_of_noise(
    noise: Noise, estimates: Mapping[str, Estimate], half: float, write_noise: bool
) -> Iterator[str]:
    """Yield a sentence for each doubt about the noise. A weight of 1 reads as `half`."""
    read = estimates["read_noise"]
    if noise.spacing > 1:
        yield (
            "Part of the noise lingers for some pulses, but does not build up. It counts as read"
            f" noise, and both noises come from readings {noise.spacing} apart."
        )
    for name, cycle in estimates.items():
        if name.startswith("cycle_noise") and not cycle.low:
            subject = name.capitalize().replace("_", " ")
            yield f"{subject} cannot be told from none, or from {cycle.high:.2g}; more ramps would."
    if read.low:
        use = (
            "takes it for the last, as write_noise."
            if write_noise
            else "leaves it out: for the second set the tile's read_noise to it, and for the third"
            " fit with --write-noise."
        )
        yield (
            f"The read noise, {read.value / half:.2g} in weights, may be the instrument's, the"
            f" device's, or an error that each pulse leaves and the next replaces. The result {use}"
        )
    yield "Ramps tell nothing of retention or endurance. Intervals assume the family is right."
