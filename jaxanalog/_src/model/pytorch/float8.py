"""Weights of 8-bit floats, which state dicts hold apart from the scales that multiply them."""

from typing import Any

import numpy as np

from jaxanalog._src.model.pytorch.sources import as_array

_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
_INPUT_SCALES = ("input_scale", "scale_input")
_BLOCK = 128


def unscaled(entries: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict in which each such weight has its scale multiplied in.

    The scales that its layer had for rounding the inputs to 8 bits are left out.
    """
    result = dict(entries)
    for key, value in entries.items():
        if key.split(".")[-1] != "weight" or "float8" not in str(getattr(value, "dtype", "")):
            continue
        layer, weight = key.removesuffix("weight"), as_array(key, value)
        scales = [layer + name for name in _SCALES if layer + name in entries]
        if len(scales) > 1:
            raise ValueError(f"{key} has the scales {' and '.join(scales)}; keep one")
        for name in scales:
            weight = weight * _spread(name, as_array(name, result.pop(name)), weight.shape)
        for name in _INPUT_SCALES:
            result.pop(layer + name, None)
        result[key] = weight
    return result


def _spread(name: str, scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return each weight's scale, from one for all, for each output or for each block."""
    refusal = ValueError(
        f"{name} has shape {scale.shape}, and its weight {shape}; give one scale for all, for each"
        " output or for each block"
    )
    if scale.size == 1:
        return scale.reshape(())
    if scale.ndim > len(shape):
        raise refusal
    scale = scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))
    for axis, size in enumerate(shape):
        blocks: int = scale.shape[axis]
        is_usual = blocks == -(-size // _BLOCK)  # The last block of the usual size may be short.
        if not is_usual and (not blocks or size % blocks):
            raise refusal
        scale = scale.take(np.arange(size) // (_BLOCK if is_usual else size // blocks), axis)
    return scale
