"""What a trace of readings shows without any model: its outliers, its noise and its turns.

A trace is one device's readings in order, with NaN where a pulse has none. Its `directions` give
the pulse before each reading: 1 for up, -1 for down and 0 for none.
"""

import itertools
from collections.abc import Iterable

import numpy as np
import scipy

_OUTLIER_SHARE = 0.02
_LONGEST_BURST = 3
"""The most readings in a row that can be left out as one fault."""
_TURN, _DOUBT = 0.45, 0.3
"""The shares of its range by which a trace goes back in a sure reversal, and in a possible one."""
_STEADY_TURN, _STEADY_DOUBT = 0.2, 0.1
"""The shares for a sure and a possible reversal in many steps, which noise cannot explain."""


def most_outliers(count: int) -> int:
    """Return how many of `count` readings may be left out as bad. More are no accident."""
    return max(1, int(_OUTLIER_SHARE * count))


def _spikes(readings: np.ndarray, directions: np.ndarray | None = None) -> np.ndarray:
    """Return where a trace leaves its path for one reading, unless its pulses explain that.

    The first and the last reading have one neighbour, so each is a spike only if it moves against
    its pulse.
    """
    found, known = np.zeros(len(readings), bool), np.flatnonzero(~np.isnan(readings))
    if len(known) < 10:
        return found
    steps = np.diff(values := readings[known])
    span = np.ptp(scipy.ndimage.median_filter(values, 3, mode="mirror"))
    is_large = np.abs(steps) > max(8 * np.quantile(np.abs(steps), 0.8), 0.1 * span)
    is_odd = is_large[:-1] & is_large[1:] & (steps[:-1] * steps[1:] < 0)
    is_odd &= np.abs(steps[:-1] + steps[1:]) < np.abs(np.diff(steps)) / 4
    if directions is not None:
        is_against = is_large & (steps * np.diff(np.cumsum(directions, dtype=int)[known]) <= 0)
        is_odd &= is_against[:-1] | is_against[1:]
        found[known[[0, -1]]] = is_against[[0, -1]] & ~is_odd[[0, -1]]
    found[known[1:-1]] = is_odd
    return np.asarray(found & (found.sum() <= most_outliers(len(known))))


def _burst(readings: np.ndarray) -> np.ndarray:
    """Return where a trace leaps far out of its range and back, if it does so only once.

    Even at a turn such a leap is a fault, since the same pulses cause none elsewhere.
    """
    found, known = np.zeros(len(readings), bool), np.flatnonzero(~np.isnan(readings))
    if len(known) < 10:
        return found
    steps = np.diff(values := readings[known])
    span = np.ptp(scipy.ndimage.median_filter(values, 2 * _LONGEST_BURST + 1, mode="mirror"))
    leaps = np.flatnonzero(np.abs(steps) > 2 * span)
    if len(leaps) > 1 and leaps[-1] - leaps[0] <= min(_LONGEST_BURST, most_outliers(len(known))):
        is_back = abs(values[leaps[-1] + 1] - values[leaps[0]]) <= span
        found[known[leaps[0] + 1 : leaps[-1] + 1]] = is_back
    return found


def without_spikes(readings: np.ndarray, directions: np.ndarray | None = None) -> np.ndarray:
    """Return a trace with NaN for lone readings far off its path, and for one short burst."""
    readings = np.where(_spikes(readings, directions), np.nan, readings)
    return np.where(_burst(readings), np.nan, readings)


class UnclearError(ValueError):
    """A trace's readings do not show the direction of its pulses, from `position` on."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def scatter(values: np.ndarray) -> float:
    """Return the standard deviation of a trace's noise, from its second differences."""
    bends = np.diff(values, 2)
    # For normal noise, the deviation is sqrt(pi / 2) times the mean magnitude.
    return float(1.2533 * np.abs(bends).mean() / 6**0.5) if len(bends) else 0.0


def smoothed(values: np.ndarray, run: int | None = None) -> tuple[np.ndarray, float]:
    """Return a running mean just long enough to show a trace's trend, and the noise left in it.

    The mean's window stays well within `run`, the most readings in one direction.
    """
    noise, mean, width = scatter(values), values, 1
    while 2 * width + 1 <= (run or len(values)) / 4 and noise / width**0.5 > np.ptp(mean) / 20:
        width = 2 * width + 1
        mean = scipy.ndimage.uniform_filter1d(values, width, mode="reflect")
    return mean, noise / width**0.5


def longest_run(readings: np.ndarray, directions: np.ndarray) -> int:
    """Return the most readings that a trace has between two changes of direction."""
    pulses = np.flatnonzero(directions)
    turns = pulses[1:][np.diff(directions[pulses]) != 0]
    return int(np.add.reduceat(1 * ~np.isnan(readings), [0, *turns]).max())


def is_flat(values: np.ndarray) -> bool:
    """Return whether readings change by no more than their noise would make them."""
    mean, noise = smoothed(values)
    return bool(np.ptp(mean) <= 6 * noise)


def _changes(readings: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a trace without its NaNs, and the net direction of the pulses between neighbours."""
    known = np.flatnonzero(~np.isnan(readings))
    return readings[known], np.sign(np.diff(np.cumsum(directions, dtype=int)[known]))


def net_change(readings: np.ndarray, directions: np.ndarray) -> float:
    """Return a trace's total change along its pulses, which is negative if it opposes them."""
    values, between = _changes(readings, directions)
    return float(np.diff(values) @ between)


def are_flat(traces: Iterable[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether none of a device's traces has a trend, or follows its pulses.

    Each trace is a pair of its readings and its directions.
    """
    for readings, directions in traces:
        values, between = _changes(readings, directions)
        noise = min(scatter(values), values.std()) * np.linalg.norm(np.diff(np.r_[0, between, 0]))
        follows_pulses = abs(np.diff(values) @ between) > 4.5 * noise + 1e-9 * abs(values[0])
        if not is_flat(values) or follows_pulses:
            return False
    return True


def infer_directions(values: np.ndarray) -> np.ndarray:
    """Return the direction of the pulse before each reading, for ramps across most of the range.

    Raises:
        UnclearError: If the trace is flat, or goes back by an amount that noise might explain.
    """
    known = np.flatnonzero(~np.isnan(without_spikes(values)))
    if len(known) < 2 or is_flat(values[known]):
        raise UnclearError(0, "is flat, or lost in its noise")
    values = np.interp(np.arange(len(values)), known, values[known])
    second = known[1]
    if len(known) > 10 and abs(jump := values[second] - values[0]) > np.ptp(values[second:]):
        # A new device can start far from all later states, and would dwarf their turns.
        rest = values[second:]
        if not is_flat(rest) and len(set(later := _ramp_directions(rest))) > 1:
            return np.asarray(np.r_[np.full(second + 1, np.sign(jump)), later[1:]].astype(np.int8))
    return _ramp_directions(values)


def _ramp_directions(values: np.ndarray) -> np.ndarray:
    """Return the directions of a trace without gaps: find its turns, then place each exactly."""
    mean, noise = smoothed(values)
    span = np.ptp(mean)
    turns, first = _with_end_ramps(values, mean, *_turns(mean, _TURN * span))
    more, _ = _turns(mean, min(_DOUBT * span + 2 * noise, _TURN * span))
    doubts = {*more} - {*turns} if len(more) > len(turns) else set()
    if doubts := doubts or _steady_reversals(values, mean, turns, first):
        raise UnclearError(min(doubts), "turns back part of the way, by pulses or by noise")
    if len(turns) == 1 and turns[0] in (1, len(values) - 2):
        raise UnclearError(turns[0], "jumps back once at its end, by a pulse or by a bad reading")
    directions, ends = np.full(len(values), first, np.int8), [0, *turns, len(values) - 1]
    for number, (before, turn, after) in enumerate(zip(ends, turns, ends[2:], strict=False)):
        direction = first * (-1) ** number
        corner = _corner(
            direction * values[before : after + 1],
            direction * mean[before : after + 1],
            turn - before,
        )
        ends[number + 1] = before + corner
    for number, (start, end) in enumerate(itertools.pairwise(ends)):
        directions[start + 1 : end + 1] = first * (-1) ** number
    return directions


def _turns(mean: np.ndarray, depth: float) -> tuple[list[int], int]:
    """Return the extremes from which a trace goes back by `depth`, and its first direction."""
    reach = np.maximum.accumulate(mean) - np.minimum.accumulate(mean)
    best = int(np.argmax(reach >= depth))
    first = direction = 1 if mean[best] > mean[0] else -1
    turns, points = [], mean.tolist()
    for position in range(best, len(points)):
        gain = direction * (points[position] - points[best])
        if gain <= -depth:
            turns.append(best)
            direction = -direction
        if gain >= 0 or gain <= -depth:
            best = position
    return turns, first


def _bulk_range(values: np.ndarray) -> float:
    """Return the range of a trace, without the few readings that may lie far from the others."""
    return float(max(np.ptp(np.quantile(values, [0.05, 0.95])), np.ptp(values) / 50))


def _steadiness(values: np.ndarray, start: int, end: int) -> float:
    """Return by how many standard deviations of a random walk a stretch falls, in many steps.

    The stretch's largest step does not count. Means of a few readings show a fall that read noise
    hides.
    """
    best, width = 0.0, 1
    while (end - start) // width >= 3 and len(values) // width >= 10:
        kept = values[start % width :]
        steps = np.diff(kept[: len(kept) // width * width].reshape(-1, width).mean(1))
        first, count = start // width, (end - start) // width
        bends, falls = np.abs(np.diff(steps)), -steps[first : first + count]
        near = bends[max(first - count, 0) : first + 2 * count]
        noise = 1.05 * max(np.median(bends), np.median(near)) + 1e-9 * np.ptp(values)
        best = max(best, (falls.sum() - falls.max()) / noise / max(len(falls) - 1, 1) ** 0.5)
        width *= 2
    return best


def _with_end_ramps(
    values: np.ndarray, mean: np.ndarray, turns: list[int], first: int
) -> tuple[list[int], int]:
    """Return `turns` with those of a short first and a short last ramp, and the first direction.

    A measurement starts wherever the device was and may stop anywhere, so the ramps at its ends
    need not span the range.
    """
    last, size = first * (-1) ** len(turns), len(values) - 1

    def turn_within(direction: int, order: slice, reach: int) -> int:
        """Return where a steady fall ends at the start of a supposed rise, or 0 without one."""
        level = direction * mean[order][: reach + 1]
        turn = int(level.argmin())
        share = (level[0] - level[turn]) / _bulk_range(values)
        if share < _STEADY_DOUBT or _steadiness(direction * values[order], 0, turn) < 3.5:
            return 0
        if share < _STEADY_TURN:
            position = np.arange(size + 1)[order][turn]
            raise UnclearError(position, "turns back a little, by pulses or by itself")
        return turn

    head = turn_within(first, slice(None), turns[0] if turns else size)
    tail = turn_within(-last, slice(None, None, -1), size - (turns[-1] if turns else 0))
    return [head] * bool(head) + turns + [size - tail] * bool(tail), -first if head else first


def _steady_reversals(
    values: np.ndarray, mean: np.ndarray, turns: list[int], first: int
) -> set[int]:
    """Return the positions within supposed ramps from which a trace goes back in many steps."""
    found = set()
    for number, (start, end) in enumerate(itertools.pairwise([0, *turns, len(values) - 1])):
        direction = first * (-1) ** number
        level = direction * mean[start : end + 1]
        low = int((falls := np.maximum.accumulate(level) - level).argmax())
        high = int(level[: low + 1].argmax())
        is_deep = falls[low] > _STEADY_DOUBT * _bulk_range(values) if falls[low] else False
        if is_deep and _steadiness(direction * values[start : end + 1], high, low) > 6:
            found.add(start + high)
    return found


def _corner(values: np.ndarray, mean: np.ndarray, peak: int) -> int:
    """Return the last reading of a rise, which may stay level for long before the fall."""
    drop = mean[peak] - mean[peak:]
    end = peak + int(np.argmax(drop >= 0.4 * drop.max()))
    tilt = drop[end - peak] / (end - peak + 1) / 2
    knee = peak + int(np.argmax(tilt * np.arange(end - peak + 1) - drop[: end - peak + 1]))
    reach = max(end - knee, 3)
    near = np.arange(max(knee - 2 * reach, 0), min(knee + reach, len(values) - 1) + 1)

    def misfit(corner: int) -> float:
        """Return the squared error of a line up to `corner` and a parabola from there."""
        after = np.maximum(near - corner, 0) / reach
        basis = np.stack([np.ones(len(near)), (near - corner) / reach, after, after**2], 1)
        return float(np.sum((basis @ np.linalg.lstsq(basis, values[near])[0] - values[near]) ** 2))

    # The median leaves out the bends at the turns, so that clean readings show no noise.
    noise = np.median(np.abs(np.diff(values, 3))) / 3.02 if len(values) > 3 else 0
    is_high = values >= mean[peak] - 3 * noise
    is_candidate = (near >= knee - reach) & (near > 0) & (near < near[-1] - 1) & is_high[near]
    candidates, last = near[is_candidate], np.flatnonzero(is_high[:end]).max(initial=peak)
    return int(min(candidates[:: 1 + len(candidates) // 100], key=misfit, default=last))
