"""Finding each analog layer's parameters in a tree: its kernel, and what lies beside that."""

import dataclasses
import functools
from typing import Any

from jax import Array

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.read.crossbar.layer_state import Crossbar, Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.crossbar.weight_scales import by_weight
from jaxanalog._src.traces.analog_weight import is_analog
from jaxanalog._src.traces.paths import content, is_variable, parameters


@dataclasses.dataclass(frozen=True)
class Mount:
    """The path of a kernel, and its tiles. An optimizer keeps this: NNX shows it only to `init`."""

    kernel: str
    placement: Placement

    def beside(self, name: str) -> str:
        """Return the path of another of the layer's parameters."""
        return "/".join([*self.kernel.split("/")[:-1], name])

    def crossbar(self, stored: dict[str, Any]) -> Crossbar:
        """Return the layer, with its weight scale. `stored` is by path."""

        def array(name: str) -> Array:
            if (found := content(stored.get(self.beside(name)))) is None:
                raise ValueError(
                    f"params lacks {self.beside(name)}, which goes with {self.kernel}; give both to"
                    " this optimizer, under one label in a partition"
                )
            return found

        own = {name: array(name) for name in ["weight_scale"] if name in self.placement.array_specs}
        bias = array("bias") if self.placement.has_bias else None
        return Crossbar(content(stored[self.kernel]), bias, self.placement).with_variables(own)


def placement_of(parameter: Any) -> Placement | None:
    """Return what a marked parameter knows about its tiles."""
    if is_variable(parameter):
        return parameter.get_metadata().get("placement")
    return getattr(parameter, "_placement", None)


def mounts(params: Any) -> tuple[Mount, ...]:
    """Return the analog layers that have a parameter in a tree."""
    stored, found = parameters(params), {}
    for path, parameter in stored.items():
        placement = placement_of(parameter) if is_analog(parameter) else None
        if placement and placement.memory:
            raise ValueError(f"{path} is programmed; train the model that was passed to program")
        if is_analog(parameter) and (w := content(parameter)) is not None:
            mount = Mount(path, placement or Placement(TileConfig(), w.shape))
            if placement and placement.has_bias and path == mount.beside("bias"):
                mount = Mount(mount.beside("kernel"), placement)
            found[mount.kernel] = mount
    return tuple(found.values())


class Scales:
    """The weight scales in force in a tree of parameters, for the layers that have them.

    Attributes:
        stored: What each `weight_scale` parameter is to hold, by its path.
        columns: Each analog parameter's scales, `[*stack, input tiles, n_out]`.
    """

    def __init__(self, scaled: tuple[Mount, ...], params: Any) -> None:
        self.stored: dict[str, Array] = {}
        self.columns: dict[str, Array] = {}
        self._units: dict[str, Array] = {}
        leaves = parameters(params)
        for mount in scaled:
            if content(leaves.get(mount.kernel)) is None:
                raise ValueError(f"params lacks {mount.kernel}; give it its analog bias's label")
            crossbar = mount.crossbar(leaves)
            scale = crossbar.over_stack(lambda c: c.scale)
            self.stored[mount.beside("weight_scale")] = self.columns[mount.kernel] = scale
            self._units[mount.kernel] = meshes.automatic(
                functools.partial(by_weight, layout=mount.placement.kernel_layout),
                scale,
                placing=crossbar.placing,
                is_needed=meshes.is_split(crossbar.kernel),
            )
            if mount.placement.has_bias:
                self.columns[mount.beside("bias")] = scale[..., -1:, :]
                self._units[mount.beside("bias")] = by_weight(
                    scale[..., -1:, :], mount.placement.bias_layout
                )

    def unit(self, path: str) -> Array | int:
        """Return what a device weight of 1 is worth in one analog parameter."""
        return self._units.get(path, 1)


def scaled_mounts(params: Any) -> tuple[Mount, ...]:
    """Return the layers that have weight scaling, of those that are to be trained in memory."""
    found = mounts(params)
    for mount in found:
        check_pulsed(mount.kernel, mount.placement.tile)
    return tuple(mount for mount in found if mount.placement.tile.weight_scaling)


def check_pulsed(name: str, tile: TileConfig) -> None:
    """Refuse tiles that pulses cannot train."""
    if tile.slicing:
        raise ValueError(
            f"{name} has slicing, but pulses write one cell a weight and carry no digit; train"
            " hardware-aware, or without slicing and configure it afterwards"
        )
