"""What a layer keeps about its tiles, in one form for every framework."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.layout import Axes, Layout
from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.read.converters.io_config import is_varied
from jaxanalog._src.read.crossbar import slicing, weight_scales
from jaxanalog._src.read.crossbar.tile_config import TileConfig

OWN = ("weight_scale", "out_scale", "input_range", "range_count", "adc_range", "periphery")
"""The arrays that a tile's config can ask for."""
TRANSIENT = ("chip", "values", "observer")
"""What operations add: the programming, overrides of fields, and a hook that watches the inputs."""
BEFORE_THE_ADC = (
    *("input_scaling", "max_input", "assumed_max_weight", "dac_bound"),
    *("two_pass", "bit_serial", "bits_per_pass", "adc_bound"),
)
"""The settings of `IO` that set the size of an ADC's inputs, as a share of its bound."""


@dataclasses.dataclass(frozen=True, repr=False)
class Placement:
    """The static facts of a kernel on tiles.

    Attributes:
        tile: Their config.
        shape: The kernel's, without the axes of stacked layers.
        groups: Its feature groups.
        has_bias: Whether an analog bias is the last row.
        memory: What it has been programmed into, if it has.
        axes: Which of the kernel's axes are rows and columns, if not the usual ones.
        bias_shape: That of the analog bias, if it is not a vector.
        is_on_chip: In an NNX parameter's metadata, whether its layer is programmed. It is not
            compared, so that a chip's parameters are the same pytree as its model's.
    """

    tile: TileConfig
    shape: tuple[int, ...]
    groups: int = 1
    has_bias: bool = False
    memory: Memory | None = None
    axes: Axes | None = None
    bias_shape: tuple[int, ...] | None = None
    is_on_chip: bool = dataclasses.field(default=False, compare=False)

    def __repr__(self) -> str:
        return f"Placement({self.shape}{', programmed' if self.memory else ''})"

    @property
    def unprogrammed(self) -> "Placement":
        """The same facts, without the memory."""
        return dataclasses.replace(self, memory=None)

    @functools.cached_property
    def layout(self) -> Layout:
        """How the matrix lies on the tiles, with its bias."""
        rows, columns = (self.axes or Axes.usual(len(self.shape))).sizes(self.shape)
        shape = (rows + self.has_bias, columns)
        return Layout.of(shape, self.groups, self.tile.max_inputs, self.tile.max_outputs)

    @functools.cached_property
    def wide_layout(self) -> Layout:
        """How the devices do: with the tiles of every slice, and their offset columns."""
        return slicing.widened(self.tile.slicing, self.layout) if self.tile.slicing else self.layout

    @property
    def binding(self) -> tuple:
        """What a programming is made for, and void without."""
        return self.layout, self.tile.weight_scaling, self.tile.slicing, self.tile.wires

    @property
    def kernel_layout(self) -> Layout:
        """How the kernel alone does."""
        axes = self.axes or Axes.usual(len(self.shape))
        return self.layout.of_kernel(self.shape, axes, self.has_bias)

    @property
    def bias_layout(self) -> Layout:
        """How an analog bias does."""
        shape = (self.layout.n_out,) if self.bias_shape is None else self.bias_shape
        return self.layout.of_bias(shape)

    @property
    def starts(self) -> dict[str, tuple[tuple[int, ...], float]]:
        """The shape and the first value of each array that the config asks for."""
        tile, layout = self.tile, self.layout
        found: dict[str, tuple[tuple[int, ...], float]] = {}
        columns = (len(layout.inputs.sizes), layout.n_out)
        if scaling := tile.weight_scaling:
            found["weight_scale"] = (columns, scaling.initial or 0.0)
        if tile.out_scale:
            tiles = self.groups * len(layout.outputs.sizes)
            found["out_scale"] = ((layout.n_out if tile.out_scale == "column" else tiles,), 1.0)
        if limits := tile.input_range:
            found["input_range"] = ((self.groups * columns[0],), limits.initial)
            if limits.warm_up:
                found["range_count"] = (found["input_range"][0], 0.0)
        if tile.adc_range:
            found["adc_range"] = ((columns[0], self.wide_layout.n_out), 1.0)
        if is_varied(tile.forward) or is_varied(tile.backward):
            found["periphery"] = ((4,), 0.0)
        return found

    def initial(self, name: str, key: Callable[[], Array]) -> Array:
        """Return the first value of one of them. `key` is called if it is drawn."""
        if name == "periphery":
            return prng.to_floats(prng.seeds(key()))
        return jnp.full(*self.starts[name], jnp.float32)

    def has_out_scales_of(self, other: "Placement") -> bool:
        """Return whether the same outputs share each learned scale in both."""
        is_alike = self.tile.out_scale == "column" or self.layout.outputs == other.layout.outputs
        return is_alike and self.tile.out_scale == other.tile.out_scale

    def has_adc_ranges_of(self, other: "Placement") -> bool:
        """Return whether each calibrated ADC sees signals of the same size in both."""

        def facts(placement: Placement) -> tuple:
            tile = placement.tile
            io = [getattr(tile.forward, name) for name in BEFORE_THE_ADC]
            scaling = tile.weight_scaling and tile.weight_scaling.replace(initial=None)
            return placement.layout, tile.slicing, tile.adc_range, scaling, not tile.input_range, io

        return facts(self) == facts(other)

    def is_parameter(self, name: str) -> bool:
        """Return whether optimizers see one of them."""
        is_learned = bool(self.tile.input_range and self.tile.input_range.learned)
        return name in ("weight_scale", "out_scale") or (name == "input_range" and is_learned)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Crossbar:
    """A kernel with all that its tiles keep. Arrays start with the axes of any stacked layers.

    Attributes:
        kernel: The weights.
        bias: An analog bias, or None.
        own: The entries of `OWN` and `TRANSIENT` that there are.
        placement: Static.
    """

    kernel: Array
    bias: Array | None
    own: Tree
    placement: Placement = dataclasses.field(metadata={"static": True})

    @property
    def stack(self) -> tuple[int, ...]:
        """The axes of stacked layers."""
        return self.kernel.shape[: self.kernel.ndim - len(self.placement.shape)]

    def holding(self, **own: Any) -> "Crossbar":
        """Return it with entries set, or removed where they are None."""
        kept = {name: value for name, value in (self.own | own).items() if value is not None}
        return dataclasses.replace(self, own=kept)

    def with_placement(self, **facts: Any) -> "Crossbar":
        """Return it with other static facts."""
        return dataclasses.replace(self, placement=dataclasses.replace(self.placement, **facts))

    def with_values(self, values: Mapping[str, Array]) -> "Crossbar":
        """Return it with more overrides of continuous fields."""
        new = {path: jnp.full(self.stack, value, jnp.float32) for path, value in values.items()}
        return self.holding(values=self.own.get("values", {}) | new or None)

    @property
    def range_count(self) -> Array:
        """The calls on which each input range has warmed up. Linen may have left them out."""
        return self.own.get("range_count", jnp.zeros(self.own["input_range"].shape, jnp.float32))

    @property
    def acting(self) -> TileConfig:
        """The config that a call follows. A calibration looks at the digital network."""
        tile, observer = self.placement.tile, self.own.get("observer")
        return tile.replace(bypass=True) if observer and observer.func.is_digital else tile

    def over_stack(self, function: Callable[..., Any], *more: Any) -> Any:
        """Return `function(crossbar, *more)`, mapped over the stacked layers."""
        for _ in self.stack:
            function = jax.vmap(function)
        return meshes.automatic(function, self, *more, placing=self.placing)

    def placing(self, shape: tuple[int, ...]) -> meshes.Spec:
        """Return how an array that goes with the kernel is split over `Explicit` mesh axes."""
        spec = meshes.spec_of(self.kernel)
        return meshes.beside(self.kernel.shape, spec, self.placement.kernel_layout)(shape)

    def each(self, function: Callable[..., Any], seed: Array, *more: Any) -> Any:
        """Likewise `function(seed, crossbar, *more)`, with a seed for each layer."""
        seeds = jnp.moveaxis(prng.fork(seed, prng.counters(self.stack)), 0, -1)
        return self.over_stack(
            lambda one, *arrays: function(arrays[0], one, *arrays[1:]), seeds, *more
        )

    # The rest is for one layer, with no stack.

    @property
    def tile(self) -> TileConfig:
        """The config with its overrides, which may be traced."""
        return overridden(self.placement.tile, self.own.get("values", {}))

    @property
    def memory(self) -> Memory:
        """Likewise."""
        assert self.placement.memory is not None
        memory = overridden(self.placement.memory, self.own.get("values", {}), "memory.")
        return slicing.memory_of(self.placement.tile.slicing, memory, self.placement.wide_layout)

    @property
    def matrix(self) -> Array:
        """The kernel as a matrix of at least float32, with the bias as its last row."""
        w = self.placement.kernel_layout.axes.to_matrix(self.kernel)
        if self.bias is not None:
            w = jnp.concatenate([w, self.bias.reshape(1, -1).astype(w.dtype)])
        return w.astype(jnp.promote_types(w.dtype, jnp.float32))

    def with_matrix(self, w: Array) -> "Crossbar":
        """Undo `matrix`."""
        layout, bias = self.placement.kernel_layout, self.bias
        kernel = layout.from_matrix(w[: layout.n_in]).astype(self.kernel.dtype)
        bias = None if bias is None else w[-1].reshape(bias.shape).astype(bias.dtype)
        return Crossbar(kernel, bias, self.own, self.placement)

    def folded(self) -> tuple[Array, Array | None]:
        """Return the kernel and the bias times the learned output scales."""
        new = self.with_matrix(self.matrix * self.out_scale[None])  # type: ignore[index]
        return new.kernel, new.bias

    @property
    def scale(self) -> Array | None:
        """The weight scales in force, `[input tiles, n_out]`."""
        if not (scaling := self.tile.weight_scaling):
            return None
        stored, w = lax.stop_gradient((self.own["weight_scale"], self.matrix))
        return weight_scales.current(scaling, stored, w, self.placement.layout)

    @property
    def device_weights(self) -> Array:
        """The weights that the devices are meant to hold, by tile."""
        layout, scale = self.placement.layout, self.scale
        w = layout.to_tiles(self.matrix)
        return w if scale is None else w / layout.spread(scale)

    @property
    def is_scaled(self) -> bool:
        """Whether a weight of 1 on `wide_weights` is meant for the top of the conductance range."""
        return "weight_scale" in self.own or self.placement.tile.slicing is not None

    @property
    def slice_step(self) -> Array:
        """The device weight of a sliced weight's unit, by tile."""
        assert self.placement.tile.slicing is not None
        is_scaled = "weight_scale" in self.own
        return slicing.step(self.placement.tile.slicing, self.device_weights, is_scaled)

    @property
    def wide_weights(self) -> Array:
        """`device_weights` on the tiles of `wide_layout`."""
        if not (sliced := self.placement.tile.slicing):
            return self.device_weights
        return slicing.cut(sliced, self.device_weights, self.slice_step, self.placement.wide_layout)

    @property
    def out_scale(self) -> Array | None:
        """The learned factor on each output, `[n_out]`."""
        values, layout = self.own.get("out_scale"), self.placement.layout
        if values is None or self.placement.tile.out_scale == "column":
            return values
        return layout.gather(values.reshape(1, 1, layout.groups, -1, 1))[0]

    def periphery(self, direction: str) -> Array | None:
        """Return the seed of one direction's fixed variations."""
        stored = self.own.get("periphery")
        return None if stored is None else prng.fork(prng.from_floats(stored), direction)

    @property
    def adc_range(self) -> Any:
        """The forward ADCs' shares of their bound, as `Wiring` takes them."""
        layout, sliced = self.placement.wide_layout, self.placement.tile.slicing
        if "adc_range" in self.own:
            return layout.spread(self.own["adc_range"]).transpose(2, 0, 3, 1, 4)
        return (
            slicing.by_tile(sliced.adc_scales, layout, 2) if sliced and sliced.adc_scales else None
        )

    def check(self, remedy: str) -> None:
        """Refuse arrays that are missing, or were made for other tiles."""
        if self.kernel.shape[len(self.stack) :] != self.placement.shape:
            raise ValueError(
                f"kernel has shape {self.kernel.shape}, for a layer of {self.placement.shape}; stack"
                " layers along the first axes"
            )
        types = [self.own["chip"][k].dtype for k in ("checksum", "witness") if "chip" in self.own]
        if types and types != [jnp.float32, self.kernel.dtype]:
            raise TypeError(
                "a programmed layer has been cast to another type, which would spoil its"
                " programming; cast the model first, or narrow the activations with dtype="
            )
        for name, (shape, _) in self.placement.starts.items():
            found = getattr(self.own.get(name), "shape", None)
            if found != (*self.stack, *shape) and (found is not None or name != "range_count"):
                state = "is missing" if found is None else f"has shape {found}, not {shape}"
                raise ValueError(f"{name} {state}, for this tile config; {remedy}")
