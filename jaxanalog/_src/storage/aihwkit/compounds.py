"""Translating the compounds that are algorithms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxanalog._src.storage.aihwkit.io_parameters import is_plain, make_io, make_pulses
from jaxanalog._src.storage.aihwkit.pulsed_devices import DEVICES
from jaxanalog._src.storage.aihwkit.section import Section
from jaxanalog._src.storage.aihwkit.unit_cells import CELLS, make_cell, parts
from jaxanalog._src.write.optim.algorithms.by_name import RULES
from jaxanalog._src.write.optim.algorithms.rule import Rule

Settings = dict[str, Any]


def _transfers(compound: Section) -> Settings:
    """Return the settings of every transfer algorithm."""
    fast, slow, *more = map(make_cell, parts(compound, [*DEVICES, *CELLS], at_least=2))
    arrays = 2 + len(more)
    compound.ignore("no_self_transfer")  # A transfer to itself does nothing.

    def per_link(field: str) -> Any:
        single, each = compound[field], compound[f"{field}_vec"]
        if each and len(each) != arrays:
            compound.refuse(f"{field}_vec", f"give {arrays} values, one for each device")
        return single if not each else each[0] if arrays == 2 else tuple(each[:-1])

    def rounded(period: float) -> float:
        return max(period if unit == "batches" else math.floor(period + 0.5), 0)

    period, unit = per_link("transfer_every"), "batches" if compound["units_in_mbatch"] else "rows"
    if more and unit == "rows" and not isinstance(period, tuple) and period % 1:
        compound.refuse("transfer_every", "in a chain, use whole rows, or transfer_every_vec")
    period = tuple(map(rounded, period)) if isinstance(period, tuple) else rounded(period)
    has_rate = compound["fast_lr"] > 0
    # aihwkit plans the fast array's trains for the mean of all the arrays' steps.
    share = 1 / (1 + (arrays - 1) / arrays * (slow.nominal_step / fast.nominal_step - 1))
    return {
        "device": slow,
        "fast_device": None if fast == slow else fast,
        # aihwkit gives every later array the second one's settings.
        **({"middle_devices": (slow,) * len(more)} if more else {}),
        "fast_rate": share * (compound["fast_lr"] if has_rate else 1),
        "scale_fast_rate": compound["scale_fast_lr"] or not has_rate,
        "fast_gain": per_link("gamma"),
        "slow_gain": (compound["gamma_vec"] or [1.0])[-1],
        "transfer_period": period,
        "transfer_unit": unit,
        "transfer_lines": "inputs" if compound["transfer_columns"] else "outputs",
        "transfer_rate": per_link("transfer_lr"),
        "scale_transfer_rate": compound["scale_transfer_lr"],
        "transfer_io": make_io(
            compound, "transfer_forward", rereads_apply=False, scaling_applies=False
        ),
        "transfer_pulses": make_pulses(compound, "transfer_update", is_plain=is_plain(slow)),
    }


def _chain(compound: Section) -> Settings:
    return _transfers(compound) | {
        "lines_per_transfer": compound["n_reads_per_transfer"],
        "transfer_order": "random" if compound["random_selection"] else "sequential",
    }


def _buffer(compound: Section) -> Settings:
    return {
        "buffer_mode": "forget" if compound["forget_buffer"] else "subtract",
        "buffer_momentum": compound["momentum"],
        "write_scale": compound["step"],
    }


def _tiki_taka(compound: Section) -> tuple[str, Settings]:
    return "tiki_taka", _chain(compound) | {"reset_probability": compound.size("with_reset_prob")}


def _buffered(compound: Section) -> tuple[str, Settings]:
    compound.ignore("with_reset_prob")
    threshold = {"threshold": compound["thres_scale"]}
    return "buffered_transfer", _chain(compound) | _buffer(compound) | threshold


def _ttv2(compound: Section) -> Settings:
    if len(compound["unit_cell_devices"]) != 2:
        compound.refuse("unit_cell_devices", "list two")
    if compound["transfer_every"] < 0:  # Undocumented, and it makes each transfer twice.
        compound.refuse("transfer_every", "give the period itself")
    settings = _transfers(compound) | _buffer(compound)
    threshold, rows = compound["buffer_granularity"], compound["auto_granularity"]
    if rows > 0 and settings["transfer_period"]:  # aihwkit's threshold uses the period as given.
        if not compound["transfer_every"]:
            compound.refuse("transfer_every", "auto_granularity divides by it; use the period")
        rows *= settings["transfer_period"] / compound["transfer_every"]
    threshold = threshold if threshold > 0 else 1.0
    if compound["correct_gradient_magnitudes"]:  # It divides by the fast rate as given.
        threshold /= settings["fast_rate"] / (compound["fast_lr"] if compound["fast_lr"] > 0 else 1)
    momentum, is_scaled = compound["auto_momentum"], compound["auto_scale"]
    return settings | {
        "threshold": threshold,
        "threshold_rows": rows if rows > 0 else None,
        "peak_momentum": momentum if is_scaled and compound["fast_lr"] > 0 else None,
        "match_gradient": compound["correct_gradient_magnitudes"],
    }


def _reads_between_flips(compound: Section) -> int:
    """aihwkit rounds this up in single precision."""
    return max(math.ceil(np.float32(1) / np.float32(compound["in_chop_prob"])), 2)


def _chopped(compound: Section) -> tuple[str, Settings]:
    settings = _ttv2(compound)
    if compound["no_buffer"]:
        settings |= {"buffer_mode": "none", "buffer_momentum": 0.0}
    chance, cross = (max(compound[f"{side}_chop_prob"], 0) for side in ("in", "out"))
    if compound["in_chop_random"] or not chance:
        settings["chop_probability"] = chance
    else:
        settings["chop_period"] = _reads_between_flips(compound)
    if not chance and not cross:
        del settings["chop_probability"]
        return "ttv2", settings
    return "chopped_ttv2", settings | {"cross_chop_probability": cross or None}


def _dynamic(compound: Section) -> tuple[str, Settings]:
    if compound["in_chop_prob"] <= 0:
        compound.refuse("in_chop_prob", "AGAD needs its choppers; use a positive value")
    compound.ignore("no_buffer", "out_chop_prob", "buffer_cap")
    return "agad", _ttv2(compound) | {
        "chop_period": _reads_between_flips(compound),
        "chop_probability": compound["in_chop_prob"] if compound["in_chop_random"] else None,
        "mean_turnover": compound["tail_weightening"],
        "buffer_cap": None if compound["forget_buffer"] else compound.size("buffer_cap"),
        "average_readings": compound["experimental_correct_accumulation"],
    }


def _mixed_precision(compound: Section) -> tuple[str, Settings]:
    lines, is_random = compound["n_rows_per_transfer"], compound["random_row"]
    settings = {
        "device": make_cell(compound.inner("device", *DEVICES, *CELLS)),
        "threshold": compound["granularity"] if compound["granularity"] > 0 else None,
        "write_scale": compound["transfer_lr"] or 1.0,
        "transfer_period": max(compound["transfer_every"], 0)
        * bool(lines and compound["transfer_lr"]),
        "lines_per_transfer": lines if lines > 0 else None,
        "transfer_order": "random" if is_random and lines > 0 else "sequential",
    }
    for theirs, ours in (("x", "input"), ("d", "error")):
        bins, is_stochastic = compound[f"n_{theirs}_bins"], compound[f"stoc_round_{theirs}"]
        if bins > 0:
            settings[f"{ours}_levels"] = bins // 2 * 2 + 1
            settings[f"{ours}_rounding"] = "stochastic" if is_stochastic else "nearest"
    return "mixed_precision", settings


COMPOUNDS: dict[str, Callable[[Section], tuple[str, Settings]]] = {
    "TransferCompound": _tiki_taka,
    "BufferedTransferCompound": _buffered,
    "ChoppedTransferCompound": _chopped,
    "DynamicTransferCompound": _dynamic,
    "MixedPrecisionCompound": _mixed_precision,
}


def make_rule(device: Section, **shared: Any) -> Rule:
    """Return the algorithm that a config's device stands for."""
    if device.kind not in COMPOUNDS:
        return RULES["sgd"](device=make_cell(device), **shared)
    device.ignore("construction_seed")
    name, settings = COMPOUNDS[device.kind](device)
    return device.build(RULES[name], **settings, **shared)
