"""A PyTorch module as a pure JAX function of its parameters, and the way back for the weights."""

import copy
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import DTypeLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.function.tiled_params import digital_array, is_tiled, map_weights
from jaxanalog._src.frontends.function.traced_function import Signature
from jaxanalog._src.frontends.torch import tensors
from jaxanalog._src.frontends.torch.aten_arrays import Operation
from jaxanalog._src.frontends.torch.exported_graph import OPERATIONS, Graph

Params = dict[str, Array]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def to_jax(
    module: torch.nn.Module, /, *example_args: PyTree, **example_kwargs: PyTree
) -> tuple["TorchFunction", Params]:
    """Return `(function, params)`, where `function(params, *args)` computes the module in JAX.

    The function is the module in evaluation mode. It takes arrays in place of tensors, in any
    shapes that the module takes, and works under jit, grad and vmap. Each new set of shapes is
    traced once with `torch.export`. The module itself is not changed.

    `params` has a copy of each parameter, under its name in the state dict. A tied weight has its
    first name. Buffers, such as batch statistics, are constants of the function.

    Args:
        module: The module. A Hugging Face model runs without its cache: see `ja.torch.decoder`.
        example_args: Arguments of the module, as tensors or arrays. They are traced at once, so
            that an operation that is not supported is named now.
        example_kwargs: Keywords of the module.

    >>> import jaxanalog as ja
    >>> function, params = ja.torch.to_jax(torch.nn.Linear(4, 2), torch.ones(1, 4))
    >>> list(params), function(params, jnp.ones((3, 4))).shape
    (['weight', 'bias'], (3, 2))
    """
    function = TorchFunction(module, lambda module, *args, **kwargs: module(*args, **kwargs))
    if example_args or example_kwargs:
        function.graph(*Signature.of(_without_tensors((example_args, example_kwargs))))
    return function, function.params()


class TorchFunction:
    """A module as the JAX function `f(params, *args, **kwargs)`.

    Args:
        module: The module.
        call: `call(module, *args, **kwargs)` runs it in PyTorch.
        operations: The JAX function of each of ATen's operations.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Callable[..., object],
        operations: Mapping[str, Operation] = OPERATIONS,
    ) -> None:
        self._names = _first_names(module)
        self.module = _for_evaluation(module)
        self._call, self._operations = call, operations
        self._graphs: dict[Hashable, Graph] = {}

    def __repr__(self) -> str:
        return f"TorchFunction({type(self.module).__name__})"

    def params(self) -> Params:
        """Return a copy of the module's parameters."""
        state = self.module.state_dict()
        return {name: tensors.as_array(state[name]) for name in dict.fromkeys(self._names.values())}

    def graph(self, signature: Signature, arrays: Sequence[Array]) -> Graph:
        """Return the graph of a call on `(args, kwargs)`. The first call of its kind exports it."""
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, self._type_for(a)) for a in arrays)

        def call(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> object:
            args, kwargs = signature.filled(inputs)
            return self._call(module, *args, **kwargs)

        if (signature, shapes) not in self._graphs:
            self._graphs[signature, shapes] = Graph(self.module, call, shapes, self._operations)
        return self._graphs[signature, shapes]

    def _type_for(self, array: Array) -> DTypeLike:
        """Return an input's type. NumPy's doubles become floats, unless the module has doubles."""
        has_doubles = any(p.dtype is torch.float64 for p in self.module.parameters())
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize >= 4:
            return np.dtype(np.float64 if has_doubles else np.float32)
        return np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))

    def __call__(self, params: Mapping[str, Array], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Return the module's results, with arrays in place of tensors."""
        checks.instance("params", params, kind=Mapping, example="the dict that to_jax returned")
        signature, arrays = Signature.of(_without_tensors((args, kwargs)))
        shapes = {name: tuple(a.shape) for name, a in self.module.state_dict().items()}

        def state(name: str) -> Array | None:
            return (
                _checked(params, self._names[name], shapes[name]) if name in self._names else None
            )

        return self.graph(signature, arrays)(state, list(map(jnp.asarray, arrays)))


def _checked(params: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    if name not in params:
        raise ValueError(f"params lacks {name!r}; use those that to_jax returned for this module")
    if is_tiled(params[name]):
        raise TypeError(f"{name} is on tiles; call the apply of ja.convert, or use ja.to_digital")
    if params[name].shape != shape:
        raise ValueError(f"{name} has shape {params[name].shape}; use the module's, {shape}")
    return jnp.asarray(params[name])


def _without_tensors(arguments: PyTree) -> PyTree:
    """Return arguments with arrays for tensors, and a dict for a tokenizer's mapping."""

    def one(leaf: object) -> object:
        if isinstance(leaf, Mapping):
            return _without_tensors(dict(leaf))
        return tensors.as_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return jax.tree.map(one, arguments)


def _first_names(module: torch.nn.Module) -> dict[str, str]:
    """Return the first name of each parameter in the state dict, by each of its names."""
    example = "a torch.nn.Module, and not its state dict or its class"
    checks.instance("module", module, kind=torch.nn.Module, example=example)
    first: dict[int, str] = {}
    names = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        is_weight = isinstance(tensor, torch.nn.Parameter) or name.endswith(
            ("weight", "packed_params")
        )
        if is_weight and getattr(tensor, "dtype", None) not in _FLOATS:
            raise ValueError(
                f"{name} is quantised, and tiles hold floats; load the model's unquantised weights"
            )
        if isinstance(tensor, torch.nn.Parameter):
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} has no values; load the whole model, without device_map")
            names[name] = first.setdefault(id(tensor), name)
    return names


def _for_evaluation(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy in evaluation mode, which shares the module's parameters."""
    loose = (a for part in module.modules() for a in vars(part).values() if torch.is_tensor(a))
    shared = itertools.chain(module.parameters(), loose)
    twin = copy.deepcopy(module, {id(tensor): tensor for tensor in shared}).eval()
    for config in (getattr(part, "config", None) for part in twin.modules()):
        if getattr(config, "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
    return twin


def state_dict(module: torch.nn.Module, params: Mapping[str, PyTree]) -> dict[str, torch.Tensor]:
    """Return the module's state dict with the values of `params`, for `module.load_state_dict`.

    `params` are those of `to_jax`, or those that `ja.convert` has made of them. Tied weights get
    all their names. Learned scales, clips and adapters move into the weights.

    >>> import jaxanalog as ja
    >>> module = torch.nn.Linear(2, 1, bias=False)
    >>> _ = module.load_state_dict(ja.torch.state_dict(module, {"weight": jnp.ones((1, 2))}))
    >>> module.weight.tolist()
    [[1.0, 1.0]]
    """
    names = _first_names(module)
    state: dict[str, torch.Tensor] = module.state_dict()
    checks.instance("params", params, kind=Mapping, example="the dict that to_jax returned")
    for name in params:
        checks.choice("a name in params", name, options=list(dict.fromkeys(names.values())))
    digital = map_weights(digital_array, dict(params))
    new = {
        name: tensors.as_tensor(
            _checked(digital, name, tuple(state[name].shape)), state[name].dtype
        )
        for name in dict.fromkeys(names.values())
    }
    state.update({name: new[first] for name, first in names.items()})
    return state
