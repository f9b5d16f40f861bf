"""Published hardware, as values. Change one with `.replace`, and use it with any algorithm.

The numbers are those of aihwkit 1.2, which fitted them to the papers named here.
"""

import ast as _ast
import inspect as _inspect
import itertools as _itertools
import sys as _sys
from typing import NoReturn as _NoReturn

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.devices.constant_step import ConstantStep
from jaxanalog._src.hardware.devices.exponential_step import ExponentialStep
from jaxanalog._src.hardware.devices.linear_step import LinearStep
from jaxanalog._src.hardware.devices.soft_bounds import SoftBounds
from jaxanalog._src.hardware.memories.pcm import PCM
from jaxanalog._src.read.converters.io_config import IO as _IO
from jaxanalog._src.read.crossbar.input_ranges import InputRange as _InputRange
from jaxanalog._src.read.crossbar.tile_config import TileConfig as _TileConfig
from jaxanalog._src.read.crossbar.weight_scales import WeightScaling as _WeightScaling
from jaxanalog._src.write.cells.one_sided import OneSidedPair

__all__ = [
    "capacitor",
    "ecram",
    "ecram_mo",
    "gokmen_vlasov",
    "idealized",
    "inference_tile",
    "pcm",
    "pcm_memory",
    "pcm_pair",
    "reram_array_hfo2",
    "reram_array_om",
    "reram_es",
    "reram_sb",
    "training_tile",
]

_training_io = _IO(
    dac_bits=7, dac_bound=1.0, adc_bits=9, adc_bound=20.0, out_noise=0.1, input_scaling="abs_max"
)

training_tile = _TileConfig(
    forward=_training_io.replace(bound_management="iterative"),
    backward=_training_io,
    max_inputs=512,
    max_outputs=512,
)
"""The periphery of aihwkit's training presets, which never repeat a backward read."""

inference_tile = _TileConfig(
    forward=_IO(
        dac_bits=8,
        dac_bound=1.0,
        adc_bits=8,
        adc_bound=10.0,
        out_noise=0.04,
        read_noise=0.0175,
        read_noise_kind="pcm",
        ir_drop=1.0,
    ),
    max_inputs=512,
    weight_scaling=_WeightScaling(),
    out_scale="column",
    input_range=_InputRange(initial=3.0, learned=True, warm_up=100),
    block_clipped_errors=True,
)
"""The standard tile of Rasch et al., Nat. Commun. 14, 5282 (2023), with a perfect backward pass.

Like aihwkit's hardware-aware preset it has no weight noise: add `weight_noise=` for training.
"""

pcm_memory = PCM()
"""Phase-change memory in single pairs, with global drift compensation: Rasch et al. (2023)."""

gokmen_vlasov = ConstantStep(
    step=0.0016,
    step_variation=0.3,
    asymmetry_variation=0.01,
    w_min_variation=0.3,
    w_max_variation=0.3,
    cycle_noise=0.3,
    reset_noise=0.01,
)
"""The specification, with 1,200 states, of Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016)."""

idealized = gokmen_vlasov.replace(step=0.0002, asymmetry_variation=None)
"""A symmetric device with 10,000 states: Rasch, Gokmen and Haensch, IEEE Des. Test (2019)."""

capacitor = LinearStep(
    step=0.005,
    step_variation=0.1,
    asymmetry_variation=0.06,
    w_min_variation=0.07,
    w_max_variation=0.07,
    slope_up=0.05,
    slope_down=0.05,
    slope_up_variation=0.01,
    slope_down_variation=0.01,
    cycle_noise=0.3,
    cycle_noise_kind="additive",
    reset_noise=0.01,
    lifetime=1e6,
    lifetime_variation=0.3,
)
"""A CMOS capacitor cell: Li et al., Symp. VLSI Technol. (2018).

It leaks once for each optimizer step, so set `lifetime` to suit the time that a step would take.
"""

ecram = LinearStep(
    step=0.002,
    w_min=-0.8276,
    w_max=1.1724,
    step_variation=0.1,
    asymmetry_variation=0.01,
    w_min_variation=0.05,
    w_max_variation=0.05,
    slope_up=0.1153,
    slope_down=0.5085,
    slope_up_variation=0.05,
    slope_down_variation=0.05,
    cycle_noise=0.3,
    reset_noise=0.01,
)
"""Lithium electrochemical memory, with its symmetry point at 0: Tang et al., IEDM (2018)."""

ecram_mo = ecram.replace(
    step=0.00028214,
    w_min=-0.8286,
    w_max=1.1714,
    slope_up=0.4152,
    slope_down=0.7342,
    cycle_noise=2.0,
)
"""Metal-oxide electrochemical memory: Kim et al., IEDM (2019)."""

reram_es = ExponentialStep(
    step=0.00135,
    asymmetry=0.259359,
    step_variation=0.2,
    asymmetry_variation=0.05,
    w_min_variation=0.3,
    w_max_variation=0.3,
    amplitude_up=-1.18445,
    amplitude_down=-0.081404,
    steepness_up=5.0,
    steepness_down=5.0,
    stretch=-0.5,
    shift=-0.5,
    cycle_noise=5.0,
    write_noise=75.0,
    reset_noise=0.01,
)
"""Resistive memory, fitted with exponential steps: Gong et al., Nat. Commun. 9, 2102 (2018)."""

reram_sb = SoftBounds(
    step=0.002,
    w_min=-0.75,
    w_max=1.25,
    step_variation=0.3,
    asymmetry_variation=0.01,
    w_min_variation=0.4,
    w_max_variation=0.24,
    cycle_noise=3.75,
    cycle_noise_kind="additive",
    write_noise=56.0,
    reset_noise=0.01,
)
"""The same memory as `reram_es`, fitted more loosely with soft bounds."""

reram_array_om = SoftBounds(
    step=0.0949,
    step_variation=0.7829,
    step_distribution="log_normal",
    asymmetry_variation=0.01,
    w_min_variation=0.5695,
    w_max_variation=0.3499,
    cycle_noise=0.4158,
    cycle_noise_kind="additive",
    write_noise=1.4113,
    reference_variation=0.05,
    subtract_symmetry_point=True,
    reset_adds_symmetry_point=True,
    reset_noise=0.01,
)
"""A measured array of resistive memory, of the optimised material: Gong et al., IEDM (2022)."""

reram_array_hfo2 = reram_array_om.replace(
    step=0.4622,
    step_variation=0.7125,
    w_min_variation=0.599,
    w_max_variation=0.4295,
    cycle_noise=0.2174,
    write_noise=0.5841,
)
"""A measured array of hafnium oxide resistive memory: Gong et al., IEDM (2022)."""

pcm = ExponentialStep(
    step=0.01,
    w_min=0.0,
    w_max=2.0,
    step_variation=0.2,
    asymmetry_variation=0.05,
    w_max_variation=0.1,
    amplitude_up=-27.235,
    amplitude_down=-2.235,
    steepness_up=2.5,
    steepness_down=2.5,
    stretch=-1.0,
    cycle_noise=0.6,
    noise_floor=0.042,
    noise_slope=0.108,
    reset_value=0.01,
    reset_variation=0.02,
    reset_noise=0.01,
)
"""One phase-change device: Nandakumar et al., Front. Neurosci. 14, 406 (2020).

It holds no negative weight, so train on `pcm_pair`.
"""

pcm_pair = OneSidedPair(device=pcm, refresh_period=1, refresh_io=training_tile.forward)
"""Two `pcm` devices for each weight, checked for a refresh after every batch."""


def _descriptions() -> dict[str, str]:
    """Return the text under each preset, which Python does not keep."""
    body = _ast.parse(_inspect.getsource(_sys.modules[__name__])).body
    return {
        _ast.unparse(node.targets[0]): _ast.literal_eval(text.value).strip()
        for node, text in _itertools.pairwise(body)
        if isinstance(node, _ast.Assign) and isinstance(text, _ast.Expr)
    }


def __getattr__(name: str) -> _NoReturn:
    raise AttributeError(f"{name!r} is not a preset; {checks.suggest(name, __all__)}")
