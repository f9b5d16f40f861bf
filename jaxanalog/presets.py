"""Published hardware, as values. Change one with `.replace`, and use it with any algorithm.

The numbers are those of aihwkit 1.2, which fitted them to published measurements. `help` on a
preset shows its source and its units.

>>> import jaxanalog as ja
>>> ja.presets.ecram.replace(cycle_noise=0.1).step
0.002
"""

from jaxanalog._src.tile.presets import __getattr__ as __getattr__
from jaxanalog._src.tile.presets import (
    capacitor,
    ecram,
    ecram_mo,
    gokmen_vlasov,
    idealized,
    inference_tile,
    pcm,
    pcm_memory,
    pcm_pair,
    reram_array_hfo2,
    reram_array_om,
    reram_es,
    reram_sb,
    training_tile,
)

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
