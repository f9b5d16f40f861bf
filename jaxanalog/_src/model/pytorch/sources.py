"""Reading a state dict, from memory or from safetensors files, as one weight for each layer.

Two kinds of state dict spread a layer's weight over several entries, which are put together here:
those with 8-bit floats beside their scales, and aihwkit's, with an entry for each tile.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from jaxanalog._src.base import checks

Entries = dict[str, object]
"""A flat state dict. Its values, mostly arrays or PyTorch's tensors, are yet to be checked."""

_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")
_HOW_TO_CONVERT = "in PyTorch, write its state_dict() with safetensors.torch.save_file"
_DTYPES: dict[str, DTypeLike] = {
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BOOL": np.bool_,
    "C64": "<c8",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
"""The types of safetensors whose values fill whole bytes."""

_FLOAT8_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
_FLOAT8_INPUT_SCALES = ("input_scale", "scale_input")
_FLOAT8_BLOCK = 128
"""The usual length, along each axis, of a block of 8-bit weights that share a scale."""

_AIHWKIT_KEY = re.compile(
    r"(?P<layer>|.*\.)analog_module\.(?:array\.(?P<input>\d+)\.(?P<output>\d+)\.)?(?P<name>.+)"
)
"""An entry of an analog layer. If the layer has several tiles, the key numbers them."""
_AIHWKIT_WEIGHTS = ("analog_tile_state.analog_tile_weights", "tile.weight", "shared_weights")
"""Where a tile may keep its weights, `[outputs, inputs]` in device units."""
_AIHWKIT_SCALES = ("mapping_scales", "out_scaling_alpha", "alpha")


def read(source: object) -> Entries:
    """Return the entries of a state dict, or of the safetensors at a path.

    Nested entries get dotted keys. An 8-bit weight comes multiplied by its scale, and each of
    aihwkit's layers has one "weight", which is an `AihwkitLayer`.
    """
    if isinstance(source, str | os.PathLike):
        entries = _from_path(checks.path("source", source).expanduser())
    elif isinstance(source, Mapping):
        entries = dict(_flattened(source, ""))
    else:
        example = "a state_dict(), or the path of a safetensors file"
        raise TypeError(f"source is {checks.describe(source)}; use {example}")
    return _with_tiles_joined(_with_float8_scaled(entries))


def as_array(key: str, value: object) -> np.ndarray:
    """Return an array, or a tensor of PyTorch's, as a NumPy array of floats of at least 32 bits."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
        value = (tensor.float() if is_narrow else tensor).numpy()
    array = np.asarray(value)
    if "float" not in array.dtype.name:
        raise TypeError(f"{key} holds {array.dtype}; give real floats, and dequantise any others")
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def _flattened(entries: Mapping[object, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in entries.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _from_path(path: Path) -> Entries:
    """Read one safetensors file, or all the shards in a folder."""
    if not path.is_dir():
        return _from_file(path)
    files = sorted(f for f in path.glob("*.safetensors") if not f.name.startswith("."))
    if not files:
        raise ValueError(f"{path} has no .safetensors file; name one, or {_HOW_TO_CONVERT}")
    entries: Entries = {}
    for file in files:
        shard = _from_file(file)
        if twice := entries.keys() & shard.keys():
            raise ValueError(f"{path} has several files with {min(twice)}; name one of them")
        entries |= shard
    return entries


def _from_file(path: Path) -> Entries:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read ({error.strerror}); name a safetensors file"
        ) from None
    try:
        tensors = safetensors.deserialize(raw)
    except safetensors.SafetensorError as error:
        if raw.startswith(_PICKLE_STARTS):
            cause = f"a pickle or a zip file, which is never opened here; {_HOW_TO_CONVERT}"
        elif raw.startswith(b"version https://git-lfs"):
            cause = "a Git LFS pointer; fetch the file with git lfs pull"
        else:
            cause = f"truncated, or not safetensors ({error}); download or save it again"
        raise ValueError(f"{path} is {cause}") from None
    for key, tensor in tensors:
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(
                f"{key} in {path} holds {tensor['dtype']}; save it with floats of at least 8 bits"
            )
    return {
        key: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for key, tensor in sorted(tensors)
    }


def _with_float8_scaled(entries: Entries) -> Entries:
    """Return the entries with each weight of 8-bit floats multiplied by its scale.

    The scales that such a layer had for rounding its inputs to 8 bits are left out.
    """
    result = dict(entries)
    for key, value in entries.items():
        if key.split(".")[-1] != "weight" or "float8" not in str(getattr(value, "dtype", "")):
            continue
        layer, weight = key.removesuffix("weight"), as_array(key, value)
        scales = [layer + name for name in _FLOAT8_WEIGHT_SCALES if layer + name in entries]
        if len(scales) > 1:
            raise ValueError(f"{key} has the scales {' and '.join(scales)}; keep one")
        for name in scales:
            weight = weight * _broadcast_scale(name, as_array(name, result.pop(name)), weight.shape)
        for name in _FLOAT8_INPUT_SCALES:
            result.pop(layer + name, None)
        result[key] = weight
    return result


def _broadcast_scale(name: str, scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return each weight's scale, given one for all weights, for each output or for each block."""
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
        is_usual = blocks == -(-size // _FLOAT8_BLOCK)  # The last such block may be short.
        if not is_usual and (not blocks or size % blocks):
            raise refusal
        scale = scale.take(np.arange(size) // (_FLOAT8_BLOCK if is_usual else size // blocks), axis)
    return scale


class AihwkitLayer(NamedTuple):
    """One of aihwkit's analog layers, with its tiles joined.

    Attributes:
        matrix: The weights times their scales, `[outputs, inputs]`. An analog bias is one more
            column.
        ranges: The input range of each input tile, or None if the layer has none.
    """

    matrix: np.ndarray
    ranges: np.ndarray | None

    def weight_and_bias(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the weight in PyTorch's `shape`, and any analog bias. A misfit stays a matrix."""
        outputs, inputs = shape[0], int(np.prod(shape[1:]))
        if self.matrix.shape == (outputs, inputs + 1):
            # The bias's input of 1 is in units of the input range.
            bias = self.matrix[:, -1] * (1 if self.ranges is None else self.ranges[-1])
            return self.matrix[:, :-1].reshape(shape), bias
        fits = self.matrix.shape == (outputs, inputs)
        return self.matrix.reshape(shape) if fits else self.matrix, None


def _with_tiles_joined(entries: Entries) -> Entries:
    """Return the entries with one "weight", an `AihwkitLayer`, in place of each layer's tiles."""
    result: Entries = {}
    layers: dict[str, dict[tuple[int, int], Entries]] = {}
    for key, value in entries.items():
        if (match := _AIHWKIT_KEY.fullmatch(key)) is None:
            result[key] = value
        elif match["name"] == "bias":
            result[f"{match['layer']}bias"] = value
        elif value is not None:
            position = (int(match["input"] or 0), int(match["output"] or 0))
            layers.setdefault(match["layer"], {}).setdefault(position, {})[match["name"]] = value
    return result | {f"{layer}weight": _joined(layer, tiles) for layer, tiles in layers.items()}


def _joined(layer: str, tiles: dict[tuple[int, int], Entries]) -> AihwkitLayer:
    """Return a layer, given its tiles' entries by the number of the input and the output tile."""
    n_input, n_output = (max(position[axis] for position in tiles) + 1 for axis in (0, 1))
    grid = [[tiles.get((i, j), {}) for i in range(n_input)] for j in range(n_output)]
    name = f"{layer}analog_module"
    blocks = [[_scaled_weights(name, tile) for tile in row] for row in grid]
    try:
        matrix = np.block(blocks)
    except ValueError:
        raise ValueError(f"{name} has tiles that do not fit together; save it again") from None
    if any("input_range" not in tile for row in grid for tile in row):
        return AihwkitLayer(matrix, None)
    ranges = [[abs(as_array(name, tile["input_range"]).item()) for tile in row] for row in grid]
    return AihwkitLayer(matrix, np.max(ranges, 0))


def _scaled_weights(name: str, tile: Entries) -> np.ndarray:
    key = next((key for key in _AIHWKIT_WEIGHTS if key in tile), None)
    if key is None:
        raise ValueError(
            f"{name} has a tile without {_AIHWKIT_WEIGHTS[0]}; keep the nested entries"
        )
    weights = as_array(f"{name}.{key}", tile[key])
    for scale in _AIHWKIT_SCALES:
        if scale in tile:
            weights = weights * as_array(f"{name}.{scale}", tile[scale]).reshape(-1, 1)
    return weights
