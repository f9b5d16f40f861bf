"""How a tile is read: its periphery in each direction, and its size."""

import dataclasses
from typing import TypeVar

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.read.input_ranges import InputRange
from jaxanalog._src.read.io_config import IO, check_io, is_random
from jaxanalog._src.read.slicing import Slicing, check_memory
from jaxanalog._src.read.weight_noise import WeightNoise
from jaxanalog._src.read.weight_scales import PER, Per, WeightScaling
from jaxanalog._src.read.wires import Wires

C = TypeVar("C", bound=Config)


def _part(kind: type[C]) -> C | None:
    """Declare an effect that has a config of its own, and is absent by default."""
    example = f"ja.{kind.__name__}(...) or None"
    return setting(None, checks.instance, kind=kind, example=example)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TileConfig(Config):
    """How a layer's kernel is read. `TileConfig()` is ideal, and of unlimited size.

    A larger kernel is split evenly over the fewest tiles. Each has its own converters, noise
    and pulse trains, and their outputs are added digitally.

    Attributes:
        forward: The periphery of `x @ w`.
        backward: The periphery of `d @ w.T`, whose inputs are the errors.
        max_inputs: The most input lines that one tile has.
        max_outputs: The most output lines that one tile has.
        analog_bias: Keep a layer's bias on the tiles, as a last row whose input is 1.
        weight_scaling: A digital scale between the kernel and the devices.
        out_scale: Give each "column", or each "tile" of outputs, a learned factor that starts at 1.
        input_scale: Divide each input by a digital factor, and multiply its row of weights by that
            factor. `ja.inference.rescale` switches this on, and sets the factors.
        learned_clip: Clip each column at a learned share of its largest weight, which starts at 1.
            Its gradient weighs the error of clipping against the analog error, which is in
            proportion to the column's scale.
        adapter_rank: Freeze the kernel, and add the digital product `x @ down @ up` of this rank.
            `up` starts at 0. Source: Li et al., arXiv:2411.17367 (2024), from a summary of it.
        input_range: The range at which the forward inputs clip.
        adc_range: Give each "tile", or each "column" of each tile, a forward ADC bound of its own,
            which `calibrate` sets. The layer's `adc_range` holds their shares of `adc_bound`.
        weight_noise: A perturbation of the weights during training.
        slicing: Spread each weight over several devices.
        wires: The resistance of the wires, solved exactly. `IO.ir_drop` is an approximation.
        block_clipped_errors: Pass no error back to the inputs from an output at the ADC's bound.
        bypass: Switch every effect off, and compute the digital product.

    >>> TileConfig(forward=IO(out_noise=0.04), max_inputs=512)
    TileConfig(forward=IO(out_noise=0.04), max_inputs=512)
    """

    forward: IO = setting(IO(), check_io)
    backward: IO = setting(IO(), check_io)
    max_inputs: int | None = setting(None, checks.integer, at_least=1)
    max_outputs: int | None = setting(None, checks.integer, at_least=1)
    analog_bias: bool = setting(False, checks.flag)
    weight_scaling: WeightScaling | None = _part(WeightScaling)
    out_scale: Per | None = setting(None, checks.choice, options=PER)
    input_scale: bool = setting(False, checks.flag)
    learned_clip: bool = setting(False, checks.flag)
    adapter_rank: int | None = setting(None, checks.integer, at_least=1, at_most=4096)
    input_range: InputRange | None = _part(InputRange)
    adc_range: Per | None = setting(None, checks.choice, options=PER)
    weight_noise: WeightNoise | None = _part(WeightNoise)
    slicing: Slicing | None = _part(Slicing)
    wires: Wires | None = _part(Wires)
    block_clipped_errors: bool = setting(False, checks.flag)
    bypass: bool = setting(False, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        io = self.forward
        self._refuse_idle("adc_range", "a finite forward.adc_bound", bool(io.adc_bound))
        is_direct = bool(io.adc_bound) and not (io.input_scaling or io.bound_management)
        needs = "a finite forward.adc_bound, without input_scaling or bound_management"
        self._refuse_idle("block_clipped_errors", needs, is_direct)
        scaling = self.weight_scaling
        follows_columns = scaling is not None and scaling.per == "column" and not scaling.initial
        self._refuse_idle("learned_clip", "weight_scaling=ja.WeightScaling()", follows_columns)
        if self.input_range and self.input_range.min_unclipped and not is_direct:
            raise ValueError(f"input_range.min_unclipped needs {needs}; set that, or leave it out")
        if self.weight_noise and self.weight_noise.spare_bias and not self.analog_bias:
            raise ValueError("weight_noise.spare_bias needs analog_bias; set that, or leave it out")
        for name in ("forward", "backward"):
            if self.wires and (factor := getattr(self, name).ir_drop):
                raise ValueError(
                    f"{name}.ir_drop is {factor}, and wires would count the same loss again; set"
                    " one of them to None"
                )
        if self.slicing:
            self._check_slices(self.slicing)

    def _check_slices(self, slicing: Slicing) -> None:
        if slicing.adc_scales and (self.adc_range or not self.forward.adc_bound):
            raise ValueError(
                "slicing.adc_scales needs a finite forward.adc_bound, and no adc_range; set those,"
                " or leave it out"
            )
        if slicing.offset_column and self.backward != IO():
            raise ValueError(
                "slicing.offset_column serves forward reads alone, but backward is not ideal; set"
                " backward=ja.IO(), or use pairs"
            )
        if self.weight_noise and self.weight_noise.step:
            raise ValueError("weight_noise.step would round the slices' digits again; leave it out")
        if self.weight_noise and self.weight_noise.memory:
            check_memory(slicing, self.weight_noise.memory, "weight_noise.memory")


def check_tile(name: str, value: object) -> TileConfig:
    """Return `value` if it is a `TileConfig`."""
    example = "ja.TileConfig(...) or a preset, such as ja.presets.training_tile"
    return checks.instance(name, value, kind=TileConfig, example=example)


def needs_key(tile: TileConfig) -> bool:
    """Return whether a read in either direction draws random numbers."""
    return not tile.bypass and (is_random(tile.forward) or is_random(tile.backward))


def is_perturbed(tile: TileConfig, training: bool) -> bool:
    """Return whether a call on an unprogrammed tile draws weight noise."""
    noise = tile.weight_noise
    return noise is not None and not tile.bypass and (training or noise.in_evaluation)
