"""Translating unit cells."""

from collections.abc import Collection

from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.storage.aihwkit.io_parameters import make_io, make_pulses
from jaxanalog._src.storage.aihwkit.pulsed_devices import DEVICES, make_device
from jaxanalog._src.storage.aihwkit.section import Section
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.cells.one_sided import OneSidedPair
from jaxanalog._src.write.cells.parallel import Parallel, ReferencePair

CELLS = ("VectorUnitCell", "ReferenceUnitCell", "OneSidedUnitCell")
_MIRRORED_WHOLE = (
    "ConstantStepDevice",
    "SoftBoundsReferenceDevice",
    "PowStepDevice",
    "PowStepReferenceDevice",
)
_CHOICES = {
    "ALL": "all",
    "SINGLE_FIXED": "fixed",
    "SINGLE_SEQUENTIAL": "sequential",
    "SINGLE_RANDOM": "random",
}


def parts(cell: Section, kinds: Collection[str], at_least: int = 1) -> list[Section]:
    """Return the sections of a unit cell's devices."""
    given = cell["unit_cell_devices"]
    if len(given) < at_least:
        cell.refuse("unit_cell_devices", f"list at least {at_least}")
    return [
        Section(f"{cell.path}unit_cell_devices[{i}].", one, kinds) for i, one in enumerate(given)
    ]


def make_cell(cell: Section) -> Device | Cell:
    """Return the device or cell of a section whose class is in `DEVICES` or `CELLS`."""
    if cell.kind in DEVICES:
        return make_device(cell)
    cell.ignore("construction_seed")
    members = [make_device(part) for part in parts(cell, DEVICES)]
    if cell.kind == "OneSidedUnitCell":
        return _one_sided(cell, members[0])  # aihwkit gives both the first one's settings.
    choice, gains = cell.option("update_policy", _CHOICES), cell["gamma_vec"] or None
    first = cell["first_update_idx"]
    if cell.kind == "ReferenceUnitCell":
        members = (members * 2)[:2]
        if (choice, gains, first) == ("fixed", [1, -1], 0):
            other = None if members[0] == members[1] else members[1]
            return cell.build(ReferencePair, device=members[0], reference=other)
    # aihwkit moves on to the next device before it writes.
    first = {"fixed": first, "sequential": (first + 1) % len(members)}.get(choice, 0)
    return cell.build(Parallel, devices=members, gains=gains, choice=choice, first=first)


def _one_sided(cell: Section, device: Device) -> Cell:
    mirrored = "plus" if cell["copy_inverted"] else None
    if mirrored and parts(cell, DEVICES)[0].kind not in _MIRRORED_WHOLE:
        cell.refuse("copy_inverted", f"aihwkit fully mirrors only {', '.join(_MIRRORED_WHOLE)}")
    if mirrored and device.reset_value:
        cell.refuse("copy_inverted", "aihwkit does not mirror the reset value; leave reset at 0")
    if cell["refresh_every"] <= 0:
        cell.ignore_all()
        return cell.build(OneSidedPair, device=device, mirrored=mirrored)
    return cell.build(
        OneSidedPair,
        device=device,
        mirrored=mirrored,
        refresh_period=cell["refresh_every"],
        refresh_unit="batches" if cell["units_in_mbatch"] else "rows",
        refresh_high=cell["refresh_upper_thres"],
        refresh_low=cell["refresh_lower_thres"],
        refresh_io=make_io(cell, "refresh_forward"),
        refresh_pulses=make_pulses(cell, "refresh_update", is_plain=False),
    )
