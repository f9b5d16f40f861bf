"""The devices that one family's curves can stand for, each checked by a replay."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxanalog._src.fit.intervals import Estimate
from jaxanalog._src.fit.pulsed import data_limits, device_replay, measured_steps, resemblance
from jaxanalog._src.fit.pulsed.curves import Curves
from jaxanalog._src.fit.pulsed.noise_split import Residuals
from jaxanalog._src.fit.pulsed.quantities import Quantities
from jaxanalog._src.fit.pulsed.repeats import repeat, unbiased
from jaxanalog._src.fit.pulsed.resemblance import Difference
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.step_table import StepTable

_NOISY, _OVERSTATED = 0.25, 4
"""From this cycle noise on, the large steps of each direction must show this part of it."""
_MOST_NOISE = 100
"""Beyond this cycle noise, a table's digits would lose the mean step."""


class Candidate(NamedTuple):
    """A fitted device.

    Attributes:
        device: The device.
        estimates: Its quantities by name.
        caveats: What the data cannot tell of them.
        curves: The mean response of each measured device, `[ramps, pulses]`.
        difference: How its replay is unlike the readings, or None if it resembles them.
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
    unreached, abrupt = data_limits.open_bounds(residuals), data_limits.abrupt(residuals)
    repeats = repeat(residuals, unreached)
    curves.best = unbiased(curves, repeats)
    noise, quantities = repeats.noise, Quantities(curves, repeats, unit)
    estimates, fitted = dict(quantities.estimates), quantities.device(write_noise)
    for name in unreached:
        end = {"high": np.inf, "low": ramps.lowest}[name]
        estimates[name] = estimates[name]._replace(**{name: end})  # type: ignore[arg-type]
    for name in abrupt:
        step = estimates[f"step_{name}"]
        low = min(step.low, 0.8 * curves.family.full_step)
        estimates[f"step_{name}"] = step._replace(low=low, high=np.inf)
    caveats = [
        *data_limits.of_steps(abrupt),
        *data_limits.of_ramps(ramps),
        *data_limits.of_bounds(unreached, quantities.far),
    ]
    read = noise.interval("read")[0]

    def checked(device: Device, estimates: dict[str, Estimate]) -> Candidate:
        is_table = isinstance(device, StepTable)
        mean = device_replay.mean_response(device, curves) if is_table else curves.achievable()
        replay = device_replay.replay(device, ramps, mean[:, 0], quantities.frame)
        reads = read * residuals.profile * (not write_noise)
        difference = resemblance.difference(ramps, mean, replay, reads, noise.spacing)
        doubts = data_limits.of_noise(noise, estimates, quantities.half, write_noise)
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
    ways = {name: 1 if name == "up" else -1 for name in ramps.directions}
    shown = {name: residuals.of_large_steps(noise, way) for name, way in ways.items()}
    cycle = noise.interval("cycle")[0]
    first = checked(fitted, estimates)
    for name, own in shown.items():
        if not first.difference and own and cycle > max(_NOISY, _OVERSTATED * own[0]):
            words = (
                f"scatters its large {name} steps by {cycle:.0%}, for {own[0]:.0%} in the readings"
            )
            first = first._replace(difference=Difference("noise", words))
    yield first
    if first.difference and first.difference.kind == "path":
        return
    sizes = {
        name: shown[name] or residuals.noise(repeats.doubted, way, (noise.kind,)).interval("cycle")
        for name, way in ways.items()
    }
    share = estimates["cycle_noise"].unit
    estimates = {name: own for name, own in estimates.items() if name != "cycle_noise"}
    estimates |= {f"cycle_noise_{name}": Estimate(*own, share) for name, own in sizes.items()}
    values = {name: own[0] for name, own in sizes.items()}
    if max(values.values()) < _MOST_NOISE:
        yield as_table(measured_steps.of_family(curves, fitted, noise.kind, values), estimates)
