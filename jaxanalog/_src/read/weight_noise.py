"""Perturbing the weights during training, so that a network learns to bear it."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import Config, continuous, setting
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.base.overrides import is_on
from jaxanalog._src.base.quantization import ROUNDINGS, Rounding, level
from jaxanalog._src.hardware.memories.memory import Memory, check_memory, coefficients, polynomial
from jaxanalog._src.read import weight_encoding
from jaxanalog._src.read.weight_scales import peaks

_NOISES = ("additive", "multiplicative", "polynomial", "memory")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class WeightNoise(Config):
    """What happens to the device weights `w` in one call, and in its backward pass.

    With `m` the largest magnitude on each tile, they are quantised, then noised, then dropped:

        w = m round(w / (m step)) step,  or with DoReFa  round(dorefa tanh(w) / (tanh(m) step)) step
        w = w + strength (m additive z1 + w multiplicative z2 + m polynomial(|w| / m) z3 + error)
        w = 0  with the probability  strength drop

    `error` is what programming `memory` would add. Gradients pass straight through to the kernel.
    Sources: Joshi et al., Nat. Commun. 11, 2473 (2020); Rasch et al., Nat. Commun. 14, 5282 (2023);
    Zhou et al., arXiv:1606.06160 (2016); in the forms that aihwkit 1.2 gives them.

    Attributes:
        step: The spacing of the levels, as a share of `m`, or with DoReFa in device units.
        rounding: How weights are rounded to those levels: "nearest" or "stochastic".
        dorefa: The magnitude that DoReFa gives the largest weight.
        additive: The standard deviation of a noise, as a share of `m`.
        multiplicative: The standard deviation of a noise, as a share of each weight.
        polynomial: The coefficients of a noise's standard deviation in `|w| / m`, constant first.
        memory: A memory model, whose programming noise and stuck devices are drawn.
        keep_sign: Reflect a weight that the noise takes across zero.
        drop: The probability of a weight of zero. The others are not scaled up.
        strength: A factor on the noise and on `drop`. `override` changes it without compiling.
        full_scale: A fixed value of `m`, in device units.
        per_sample: Draw for each entry of the inputs' first axis, or each image, not once a call.
        in_evaluation: Stay on in evaluation, until the tile is programmed.
        spare_bias: Leave an analog bias as it is.

    >>> WeightNoise(additive=0.02, drop=0.01)
    WeightNoise(additive=0.02, drop=0.01)
    """

    step: float | None = continuous(None, above=0)
    rounding: Rounding = setting("nearest", checks.choice, options=ROUNDINGS)
    dorefa: float | None = continuous(None, above=0)
    additive: float | None = continuous(None, at_least=0)
    multiplicative: float | None = continuous(None, at_least=0)
    polynomial: tuple[float, ...] | None = coefficients(None)
    memory: Memory | None = setting(None, check_memory)
    keep_sign: bool = setting(False, checks.flag)
    drop: float | None = continuous(None, at_least=0, at_most=1)
    strength: float = continuous(1.0, at_least=0)
    full_scale: float | None = continuous(None, above=0)
    per_sample: bool = setting(False, checks.flag)
    in_evaluation: bool = setting(False, checks.flag)
    spare_bias: bool = setting(False, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name for name in (*_NOISES, "step", "drop") if getattr(self, name) is not None}
        for name in ("rounding", "dorefa"):
            self._refuse_idle(name, "step", "step" in given)
        if not given:
            raise ValueError(f"{', '.join(_NOISES)}, step and drop are all None; give one of them")
        self._refuse_idle("keep_sign", "a noise", bool(given & set(_NOISES)))
        self._refuse_idle("strength", "a noise or drop", given != {"step"})
        is_drawn = given != {"step"} or self.rounding == "stochastic"
        self._refuse_idle("per_sample", "something that is drawn", is_drawn)
        is_relative = bool(given & {"step", "additive", "polynomial"})
        self._refuse_idle("full_scale", "step, additive or polynomial", is_relative)


def perturbed(
    seed: Array, noise: WeightNoise, w: Array, layout: Layout, is_scaled: bool, spares_last: bool
) -> Array:
    """Return tiled device weights with one draw of noise. `spares_last` leaves out the last row."""
    is_kept = ~layout.used
    if spares_last:
        is_kept = is_kept.at[-1, layout.inputs.sizes[-1] - 1].set(True)
    largest = peaks(jnp.where(is_kept, 0, w)) if noise.full_scale is None else noise.full_scale
    start, unit = w, jnp.where(largest == 0, 1, largest)

    def normal(name: str) -> Array:
        return prng.normal_like(prng.fork(seed, name), w)

    def uniform(name: str) -> Array:
        return prng.uniform_like(prng.fork(seed, name), w)

    if noise.step is not None:
        step = noise.step * unit
        if noise.dorefa is not None:
            w, step = noise.dorefa * jnp.tanh(w) / jnp.tanh(unit), jnp.asarray(noise.step, w.dtype)
        w = step * level(w / step, uniform("round") if noise.rounding == "stochastic" else None)
    error = jnp.zeros_like(w)
    if is_on(noise.additive):
        error += largest * noise.additive * normal("additive")
    if is_on(noise.multiplicative):
        error += w * noise.multiplicative * normal("multiplicative")
    if noise.polynomial:
        error += largest * polynomial(noise.polynomial, jnp.abs(w) / unit) * normal("polynomial")
    if memory := noise.memory:
        span = weight_encoding.Span.of(memory, w, layout, is_scaled)
        conductances = weight_encoding.programmed(
            prng.fork(seed, "memory"), memory, span.targets(memory, w)
        )
        error += span.weights(memory, conductances) - w
    noisy = w + noise.strength * error
    w = jnp.where(w < 0, -1, 1) * jnp.abs(noisy) if noise.keep_sign else noisy
    if is_on(noise.drop):
        w = jnp.where(uniform("drop") < noise.strength * noise.drop, 0, w)
    return jnp.where(is_kept, start, w)
