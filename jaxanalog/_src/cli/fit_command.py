"""The command `jaxanalog fit`: its options, its report and the files that it writes."""

import argparse
import dataclasses
import os
from pathlib import Path

from matplotlib.figure import Figure

from jaxanalog import fit, plot
from jaxanalog._src.base import atomic_files
from jaxanalog._src.cli import run_folder
from jaxanalog._src.fit.families import FAMILIES
from jaxanalog._src.fit.files.layouts import LAYOUTS
from jaxanalog._src.fit.files.read_options import MemoryOptions, PulseOptions
from jaxanalog._src.fit.fit_plots import parts

HELP = "fit a device or a memory to measurements"
DESCRIPTION = """\
Fit a device to conductance against pulse number, or with --memory a memory to programmed
conductances and their drift. Files are CSV, TSV, text columns or xlsx, plain or packed with gzip.
Their headers give each column's role and unit. The measurement is replayed on the result, which is
refused if the two are unlike. The report says how the files were read, and what they cannot tell.

examples:
  jaxanalog fit ramps.csv --output device.toml
  jaxanalog fit set.csv reset.csv --unit A --read-voltage 0.1 --output device.toml
  jaxanalog fit --memory programmed.csv retention.xlsx --output memory.toml
  jaxanalog run --device device.toml"""
_DEVICE_OPTIONS = ("family", "table", "write_noise")
"""The options of `ja.fit.device` that do not concern reading."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="the measurements")
    add("--output", type=Path, metavar="FILE.toml", help="where to write the result")
    add(
        "--figure",
        type=Path,
        metavar="FILE",
        help="where to draw the fit (default: a PNG beside --output, if that name is free)",
    )
    add("--memory", action="store_true", help="fit a memory, in place of a device")

    add = parser.add_argument_group("the device").add_argument
    add("--family", metavar="NAME", help=f"fit only one of {', '.join(FAMILIES)}")
    add("--table", action="store_true", help="keep the measured steps, as a StepTable")
    add(
        "--write-noise",
        action="store_true",
        help="take the read noise for the device's write noise",
    )

    add = parser.add_argument_group(
        "columns", "A column goes by name, or by number from 1."
    ).add_argument
    add("--columns", nargs="+", metavar="COLUMN", help="the readings' columns, or a range, as 3-55")
    for name, content in [
        ("direction", "each pulse's direction or signed voltage"),
        ("pulse", "the pulse numbers; gaps are pulses without a reading"),
        ("device", "the label of each row's device"),
        ("target", "a memory's target conductances"),
        ("time", "a memory's times"),
    ]:
        add(f"--{name}-column", metavar="COLUMN", help=f"the column of {content}")

    add = parser.add_argument_group("what the headers do not say").add_argument
    add("--unit", help="the readings' unit, such as uS, kohm, A or none")
    add("--read-voltage", type=float, metavar="VOLTS", help="the volts of each read")
    add("--time-unit", metavar="UNIT", help="the unit of a memory's times, such as s, min, h or d")
    add("--directions", nargs="+", metavar="WAY", help="up or down, for each trace in turn")
    add(
        "--pattern",
        nargs="+",
        type=int,
        metavar="N",
        help="the pulses that each trace repeats, as 100 -100",
    )
    add("--labels", nargs=2, metavar=("UP", "DOWN"), help="the texts in the direction column")
    add("--device-per", metavar="PART", help="each column or each file is a device, or all are one")
    add("--allow-stuck", action="store_true", help="count devices with flat traces as stuck")

    add = parser.add_argument_group("the format").add_argument
    add("--decimal", metavar="MARK", help="point or comma")
    add("--delimiter", help="one character, tab or space")
    add("--skip-rows", type=int, metavar="N", help="rows to pass over at the top of each file")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")

    layouts = (f"{layout.name:22}{layout.example}" for section in LAYOUTS for layout in section)
    parser.add_argument_group("layouts that are recognised (/ starts a row)", "\n".join(layouts))


def run(options: argparse.Namespace) -> None:
    """Fit, report, and write the files."""
    pulses, memory = (
        {f.name for f in dataclasses.fields(k)} for k in (PulseOptions, MemoryOptions)
    )
    values = {name: getattr(options, name) for name in sorted({*pulses, *memory, *_DEVICE_OPTIONS})}
    given = {
        name: value for name, value in values.items() if value is not None and value is not False
    }
    for name in given.keys() - (memory if options.memory else {*pulses, *_DEVICE_OPTIONS}):
        remedy = "leave one out" if options.memory else "add that, or leave it out"
        relation = "does not go with" if options.memory else "needs"
        raise ValueError(f"--{name.replace('_', '-')} {relation} --memory; {remedy}")
    output = options.output
    _check_targets(options.files, output, options.figure)

    found = (fit.memory if options.memory else fit.device)(*options.files, **given)
    if output:
        found.save(output)
    print(f"{found}\n")
    if figure := options.figure or (output and output.with_suffix(".png")):
        if options.figure or _may_replace(figure):
            _draw(found, figure, is_beside=not options.figure)
            print(f"The fit is drawn in {figure}")
        else:
            print(
                f"{figure} is another file and stays as it is. To draw the fit, add --figure FILE"
            )
    flag = "--memory" if options.memory else "--device"
    use = output and f"Use it with: jaxanalog run {flag} {run_folder.quoted(output)}"
    print(use or "To keep the result, add --output FILE.toml")


def _mark(picture: Path) -> str:
    """Return the comment that marks a PNG as drawn beside an output, so a later fit may replace it.

    The comment has the file's name, so a picture that the user has renamed is not replaced.
    """
    return f"Drawn by jaxanalog fit as {picture.name!a}"


def _may_replace(picture: Path) -> bool:
    """Return whether a path is free, or holds the picture that an earlier fit drew there."""
    if picture.is_symlink() or not picture.is_file() or not os.access(picture, os.R_OK):
        return not os.path.lexists(picture)
    with picture.open("rb") as file:
        return b"tEXtComment\0" + _mark(picture).encode() in file.read(4096)


def _draw(found: fit.DeviceFit | fit.MemoryFit, path: Path, is_beside: bool) -> None:
    """Draw each part of a fit into one file. `is_beside` marks the file as replaceable."""
    canvas = Figure(figsize=(6.5 * len(parts(found)), 4.2), layout="constrained")
    for number, part in enumerate(parts(found), 1):
        plot.fit(found, part=part, ax=canvas.add_subplot(1, len(parts(found)), number))
    metadata = {"Comment": _mark(path)} if is_beside else None
    with atomic_files.replacing(path) as partial:
        canvas.savefig(partial, dpi=150, format=path.suffix[1:], metadata=metadata)


def _check_targets(files: list[Path], output: Path | None, figure: Path | None) -> None:
    """Refuse, before the work, a path that cannot be written or that holds measurements."""
    formats = [f".{name}" for name in ("png", "pdf", "svg")]
    for option, path, suffixes in [("--output", output, [".toml"]), ("--figure", figure, formats)]:
        if not path:
            continue
        if path.exists() and any(f.exists() and os.path.samefile(f, path) for f in files):
            raise ValueError(f"{option} is {path}, which is being read; name another file")
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise ValueError(
                f"{option} is {path}; name a file that ends in {' or '.join(suffixes)}"
            )
        if not path.parent.is_dir():
            raise ValueError(
                f"{option} is {path}, in no folder that exists; make {path.parent} first"
            )
