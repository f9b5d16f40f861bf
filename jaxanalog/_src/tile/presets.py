"""Published hardware, as values that carry their own descriptions.

To add a preset, define and describe it here, and name it in this module's `__all__` and in
`jaxanalog/presets.py`.
"""

import inspect
from typing import NoReturn

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.hardware.devices.constant_step import ConstantStep
from jaxanalog._src.hardware.devices.exponential_step import ExponentialStep
from jaxanalog._src.hardware.devices.linear_step import LinearStep
from jaxanalog._src.hardware.devices.soft_bounds import SoftBounds
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.hardware.memories.pcm import PCM
from jaxanalog._src.read.input_ranges import InputRange
from jaxanalog._src.read.io_config import IO
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.read.weight_scales import WeightScaling
from jaxanalog._src.write.cells.one_sided import OneSidedPair

# In the order in which `jaxanalog presets` lists them.
__all__ = [  # noqa: RUF022
    "training_tile",
    "inference_tile",
    "pcm_memory",
    "gokmen_vlasov",
    "idealized",
    "capacitor",
    "ecram",
    "ecram_mo",
    "reram_es",
    "reram_sb",
    "reram_array_om",
    "reram_array_hfo2",
    "pcm",
    "pcm_pair",
]

_TILE_UNITS = """\
Bounds and noise are in the tile's own units, in which an input of 1 on a weight of 1 gives an
output of 1."""
_MEMORY_UNITS = "Conductances are in microsiemens, and times in seconds since programming."
_DEVICE_UNITS = """\
Steps and bounds are in device units. Most variations, and the cycle noise, are standard deviations
as a share of what they vary; write noise is in steps."""


def description(name: str) -> str:
    """Return what `help` shows for a preset: a one-line summary, its source and its units."""
    return str(globals()[checks.choice("name", name, options=__all__)].__doc__)


def _describe(preset: Config, text: str) -> None:
    """Give a preset a docstring of its own, which ends with the units of its fields."""
    if isinstance(preset, TileConfig):
        units = _TILE_UNITS
    else:
        units = _MEMORY_UNITS if isinstance(preset, Memory) else _DEVICE_UNITS
    # `copy` and `pickle` ask `__getstate__` for the state, so no copy inherits the description.
    object.__setattr__(preset, "__getstate__", dict(vars(preset)).copy)
    object.__setattr__(
        preset,
        "__doc__",
        f"{inspect.cleandoc(text)}\n\n{units}\n\nThe numbers are aihwkit 1.2's. The class"
        f" `{type(preset).__name__}` documents each field.",
    )


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{name!r} is not a preset; {checks.suggest(name, __all__)}")


_training_io = IO(
    dac_bits=7, dac_bound=1.0, adc_bits=9, adc_bound=20.0, out_noise=0.1, input_scaling="abs_max"
)

training_tile = TileConfig(
    forward=_training_io.replace(bound_management="iterative"),
    backward=_training_io,
    max_inputs=512,
    max_outputs=512,
)
_describe(
    training_tile,
    """The periphery of aihwkit's training presets, for training in memory.

    Tiles of 512 x 512 have a 7-bit DAC, a 9-bit ADC and output noise of 0.1. A forward read that
    clips is repeated; a backward read never is. Source: aihwkit 1.2.
    """,
)

inference_tile = TileConfig(
    forward=IO(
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
    weight_scaling=WeightScaling(),
    out_scale="column",
    input_range=InputRange(initial=3.0, learned=True, warm_up=100),
    block_clipped_errors=True,
)
_describe(
    inference_tile,
    """The standard tile for inference, with a perfect backward pass.

    It has 512 inputs, 8-bit converters, output and read noise, IR drop, and learned input ranges.
    Like aihwkit's hardware-aware preset it has no weight noise: add `weight_noise=` for training.
    Source: Rasch et al., Nat. Commun. 14, 5282 (2023).
    """,
)

pcm_memory = PCM()
_describe(
    pcm_memory,
    """Phase-change memory in single pairs, with global drift compensation.

    Conductances are programmed between 0 and 25 microsiemens, and drift by a power law from 20 s
    on. Source: Rasch et al., Nat. Commun. 14, 5282 (2023).
    """,
)

gokmen_vlasov = ConstantStep(
    step=0.0016,
    step_variation=0.3,
    asymmetry_variation=0.01,
    w_min_variation=0.3,
    w_max_variation=0.3,
    cycle_noise=0.3,
    reset_noise=0.01,
)
_describe(
    gokmen_vlasov,
    """The specification of a device that trains with plain SGD, with 1,200 states.

    Source: Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016).
    """,
)

idealized = gokmen_vlasov.replace(step=0.0002, asymmetry_variation=None)
_describe(
    idealized,
    """A symmetric device with 10,000 states.

    Source: Rasch, Gokmen and Haensch, IEEE Des. Test (2019).
    """,
)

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
_describe(
    capacitor,
    """A CMOS capacitor cell.

    It leaks once for each optimizer step, so set `lifetime` to suit the time that a step would
    take. Source: Li et al., Symp. VLSI Technol. (2018).
    """,
)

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
_describe(
    ecram,
    """Lithium electrochemical memory, with its symmetry point at 0.

    Source: Tang et al., IEDM (2018).
    """,
)

ecram_mo = ecram.replace(
    step=0.00028214,
    w_min=-0.8286,
    w_max=1.1714,
    slope_up=0.4152,
    slope_down=0.7342,
    cycle_noise=2.0,
)
_describe(
    ecram_mo,
    """Metal-oxide electrochemical memory.

    Source: Kim et al., IEDM (2019).
    """,
)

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
_describe(
    reram_es,
    """Resistive memory, fitted with exponential steps.

    Source: Gong et al., Nat. Commun. 9, 2102 (2018).
    """,
)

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
_describe(
    reram_sb,
    """Resistive memory, fitted with soft bounds, more loosely than `reram_es`.

    Source: Gong et al., Nat. Commun. 9, 2102 (2018).
    """,
)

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
_describe(
    reram_array_om,
    """A measured array of resistive memory, of the optimised material.

    Source: Gong et al., IEDM (2022).
    """,
)

reram_array_hfo2 = reram_array_om.replace(
    step=0.4622,
    step_variation=0.7125,
    w_min_variation=0.599,
    w_max_variation=0.4295,
    cycle_noise=0.2174,
    write_noise=0.5841,
)
_describe(
    reram_array_hfo2,
    """A measured array of hafnium oxide resistive memory.

    Source: Gong et al., IEDM (2022).
    """,
)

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
_describe(
    pcm,
    """One phase-change device, for training in memory.

    It holds no negative weight, so train on `pcm_pair`. Source: Nandakumar et al., Front.
    Neurosci. 14, 406 (2020).
    """,
)

pcm_pair = OneSidedPair(device=pcm, refresh_period=1, refresh_io=training_tile.forward)
_describe(
    pcm_pair,
    """Two `pcm` devices for each weight, checked for a refresh after every batch.

    Source of the device: Nandakumar et al., Front. Neurosci. 14, 406 (2020).
    """,
)
