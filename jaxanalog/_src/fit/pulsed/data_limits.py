"""What a set of pulse measurements cannot tell."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxanalog._src.fit.intervals import Estimate
from jaxanalog._src.fit.pulsed.noise_split import Noise, Residuals
from jaxanalog._src.fit.pulsed.ramps import Ramps


def open_bounds(residuals: Residuals) -> list[str]:
    """Return the hard bounds that the devices were not seen to stop at."""
    curves, found = residuals.curves, []
    for name, way, side in [("low", "down", -1), ("high", "up", 1)]:
        is_hard = not curves.family.has_soft_bounds or way not in curves.ramps.directions
        is_towards = (curves.ramps.ways == side) & curves.ramps.is_read
        stopped = residuals.is_stopped & is_towards & (side * residuals.states > 0.99)
        if is_hard and stopped.sum() < max(3 * curves.ramps.devices, is_towards.any(1).sum()):
            found.append(name)
    return found


def abrupt(residuals: Residuals) -> list[str]:
    """Return the directions in which one pulse nearly always reaches the bound."""
    ways, states = residuals.curves.ramps.ways, residuals.states
    found = []
    for name, way in [("up", 1), ("down", -1)]:
        moved = (ways == way) & (way * np.roll(states, 1, 1) < 0.9)
        if moved.any() and (way * states[moved] > 0.95).mean() > 0.9:
            found.append(name)
    return found


def of_steps(sudden: list[str]) -> Iterator[str]:
    """Yield a sentence for each direction whose step the readings do not show."""
    for name in sudden:
        yield f"One {name} pulse reaches the bound, so its step may be any larger one."


def of_ramps(ramps: Ramps) -> Iterator[str]:
    """Yield a sentence for each gap in what was measured."""
    if ramps.left_out:
        yield (
            f"The fit used an even sample of {len(ramps.owner):,} ramps, of {ramps.devices:,}"
            f" devices, and left {ramps.left_out:,} more out for their size."
        )
    if len(ramps.directions) == 1:
        yield (
            f"All pulses go {ramps.directions[0]}. The other direction is its mirror image, so the"
            " device's symmetry, on which training depends most, is assumed and not measured."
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


def of_bounds(unreached: list[str], far: list[str]) -> Iterator[str]:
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


def of_noise(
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
