"""Repeating the measurement on the fitted device, to see how far the fit would move."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from scipy import sparse

from jaxanalog._src.fit.pulsed import families
from jaxanalog._src.fit.pulsed.curves import Curves
from jaxanalog._src.fit.pulsed.families import HIGH, LOW, SHAPE
from jaxanalog._src.fit.pulsed.noise_split import KINDS, Noise, Residuals

_BATCH, _BATCHES = 25, 16
_HELD = 1e9
_WORSE = 1.3
_MOST_PAIRS, _RAMPS = 8, 128
"""The bias is found from enough pairs of repeats to have so many ramps, up to the most."""


class Repeats(NamedTuple):
    """What repeats of the measurement show.

    Attributes:
        noise: The noise that they have.
        errors: Each one's error in the unknowns, `[repeats, unknowns]`.
        doubted: The pulses of which it is up to chance whether they meet a bound.
    """

    noise: Noise
    errors: np.ndarray
    doubted: np.ndarray


def _walks(
    residuals: Residuals, noise: Noise, rng: np.random.Generator, batches: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of noisy states, and their readings."""
    curves = residuals.curves
    tables = np.repeat(curves.best[curves.columns][None], _BATCH, 0)
    shape = (_BATCH, *curves.ramps.ways.shape)
    for sizes in np.reshape(noise.draw(rng, batches * _BATCH), (2, batches, -1, 1, 1)).swapaxes(
        0, 1
    ):
        kicks = np.zeros((*shape, len(KINDS)), np.float32)
        kicks[..., KINDS.index(noise.kind)] = sizes[0] * rng.standard_normal(shape, np.float32)
        states = families.walk(curves.family, tables, curves.ramps.ways, kicks)
        scatter = sizes[1] * rng.standard_normal(shape, np.float32)
        scatter = scatter[..., np.arange(shape[-1]) // noise.spacing]  # It lingers for so long.
        yield states, families.readings(tables, states) + scatter * residuals.profile


def _rests(states: np.ndarray) -> np.ndarray:
    return np.abs(np.abs(states) - 1) < 1e-9


def repeat(residuals: Residuals, unreached: list[str]) -> Repeats:
    """Estimate the noise, and run a parametric bootstrap in which each refit is one linear step.

    Hard bounds that are `unreached`, "low" or "high", stay where the readings end.
    """
    curves, rng = residuals.curves, np.random.default_rng(0)
    doubted = np.zeros(residuals.mean.shape, bool)
    # The likelihood does not hold where it is up to chance whether a pulse meets a bound.
    for states, _ in _walks(residuals, residuals.noise(doubted), rng, 2):
        doubted |= (_rests(states) != _rests(residuals.states)).any(0)
    noise = residuals.noise(doubted := scipy.ndimage.maximum_filter1d(doubted, 5))

    slopes = curves.matrix(np.where(curves.ramps.is_read[..., None], residuals.slopes, 0))
    held = np.zeros(curves.size)
    if not curves.family.has_soft_bounds:
        held[curves.columns[:, [{"low": LOW, "high": HIGH}[name] for name in unreached]]] = _HELD
    solve = sparse.linalg.splu((slopes.T @ slopes + sparse.diags_array(held)).tocsc()).solve
    is_shape = np.isin(np.arange(curves.size), curves.columns[0, SHAPE:-1])
    errors: list[np.ndarray] = []
    for _, readings in _walks(residuals, noise, rng, _BATCHES):
        # Where the prior holds the shape, the prior's own doubt is the error.
        priors = is_shape * curves.scatter * rng.standard_normal((_BATCH, curves.size))
        misses = np.c_[(readings - residuals.mean).reshape(_BATCH, -1), priors]
        errors.extend(solve(slopes.T @ misses.T).T)
    return Repeats(noise, np.array(errors), doubted)


def unbiased(curves: Curves, repeats: Repeats) -> np.ndarray:
    """Return the best unknowns, less the mean error that cycle noise gives a full refit.

    A ramp's start is fitted, so it moves with the ramp's cycle noise. Where the response bends, a
    start that is too early and one that is too late do not cancel, and the steps near the start
    come out too small. Pairs of repeats with opposite noise leave just that part of the error.
    """
    best, ramps, noise = curves.best, curves.ramps, repeats.noise
    cycle, least, _ = noise.interval("cycle")
    if not least:
        return best
    pairs, starts = min(_MOST_PAIRS, -(-_RAMPS // len(ramps.ways))), curves.columns[:, -1]
    normals = np.random.default_rng(2).standard_normal((pairs, *ramps.ways.shape))
    kicks = np.zeros((_BATCH, *ramps.ways.shape, len(KINDS)), np.float32)
    kicks[1 : 2 * pairs + 1, ..., KINDS.index(noise.kind)] = cycle * np.r_[normals, -normals]
    x = best.copy()
    x[starts] = np.clip(x[starts], -1, 1)
    tables = np.repeat(x[curves.columns][None], _BATCH, 0)
    readings = families.readings(tables, families.walk(curves.family, tables, ramps.ways, kicks))
    calm, *noisy = (curves.solved(x, ramps.is_read, 8, own)[1] for own in readings[: 2 * pairs + 1])
    corrected = np.clip(best - (np.mean(noisy, 0) - calm), *curves.limits)
    # Where the readings leave unknowns open, the refits scatter along a curve, and their mean is
    # off it. That shows as a worse fit.
    before, after = (
        np.nanmean((curves.linearised(x)[0] - ramps.readings) ** 2) for x in (best, corrected)
    )
    return corrected if after < _WORSE * before else best
