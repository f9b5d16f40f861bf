"""Tensors as arrays and back, and a module's results as pytrees."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree


def jax_type(dtype: torch.dtype) -> np.dtype:
    """Return JAX's type for PyTorch's. Unless JAX has 64 bits switched on, it has 32 at most."""
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch."))))


def torch_type(dtype: DTypeLike) -> torch.dtype:
    """Return PyTorch's type for JAX's. Indices have 64 bits there."""
    found: torch.dtype = getattr(torch, jnp.dtype(dtype).name)
    return torch.int64 if found is torch.int32 else found


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values, which may still be in the tensor's memory."""
    tensor = tensor.detach().cpu()
    is_brain = tensor.dtype is torch.bfloat16  # NumPy has no such type of its own.
    values: np.ndarray = (
        tensor.view(torch.int16).numpy().view(jnp.bfloat16) if is_brain else tensor.numpy()
    )
    return values


def as_array(tensor: torch.Tensor) -> Array:
    """Return a copy of a tensor."""
    return jnp.array(as_numpy(tensor), jax_type(tensor.dtype))


def as_tensor(array: ArrayLike, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy of an array of floats."""
    values = np.asarray(array)
    return torch.from_numpy(values.astype(jnp.promote_types(values.dtype, jnp.float32))).to(dtype)


@jax.tree_util.register_pytree_with_keys_class
class Outputs(dict[str, PyTree]):
    """A module's named results, as in Hugging Face: `out.logits`, `out["logits"]` or `out[0]`."""

    def __getattr__(self, name: str) -> PyTree:
        if name not in self:
            raise AttributeError(f"the results have no {name!r}; they are {', '.join(self)}")
        return self[name]

    def __getitem__(self, name: str | int) -> PyTree:
        return super().__getitem__(name) if isinstance(name, str) else list(self.values())[name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[str, ...]]:
        """Return the results in their order, which a plain dict would lose."""
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[PyTree]) -> "Outputs":
        """Return the results with these names."""
        return cls(zip(names, values, strict=True))


def as_pytree(result: object) -> PyTree:
    """Return what a module has returned as a pytree of tensors."""
    if isinstance(result, Mapping):
        return Outputs({name: as_pytree(value) for name, value in result.items()})
    if isinstance(result, tuple | list):
        values = list(map(as_pytree, result))
        if hasattr(result, "_fields"):
            return type(result)(*values)  # type: ignore[arg-type]
        return values if isinstance(result, list) else tuple(values)
    if result is None or isinstance(result, torch.Tensor):
        return result
    raise TypeError(
        f"module returns {checks.describe(result)}; wrap it in one that returns tensors, or tuples"
        " or dicts of them"
    )
