"""Cells of text as numbers, with either decimal mark."""

import re
from collections.abc import Sequence

import numpy as np

_ERRORS = "#n/a #nv #div/0! #value! #wert! #ref! #bezug! #name? #num! #zahl! #null! #spill! #calc!"
MISSING = frozenset(["", "nan", "n/a", "na", "n.a.", "<na>", "null", *_ERRORS.split()])
"""What stands for no number, in small letters. A spreadsheet's errors do."""
FAILED = frozenset(["inf", "+inf", "-inf", "ol", "ovl", "ovld", "overflow", "err", "error"])
"""What instruments write for a reading that failed, in small letters."""
_NUMBER = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+−]?\d+)?")  # noqa: RUF001
_GROUPS = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"
_MARKS = {"point": (".", ","), "comma": (",", ".")}


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in some spelling."""
    return bool(_NUMBER.fullmatch(cell)) and any(
        parse(cell, mark) is not None for mark in ("point", "comma")
    )


def parse(cell: str, decimal: str) -> float | None:
    """Return a cell's finite value, NaN if it is missing, or None if it is something else."""
    if cell.lower() in MISSING:
        return np.nan
    if not _NUMBER.fullmatch(cell):
        return None
    mark, other = _MARKS[decimal]
    whole, point, rest = cell.replace("−", "-").partition(mark)  # noqa: RUF001
    if re.fullmatch(_GROUPS % rf"[{other}'’\s]", whole):  # noqa: RUF001
        whole = re.sub(r"[^-+\d]", "", whole)
    try:
        value = float(whole + "." * bool(point) + rest)
    except ValueError:
        return None
    return value if other not in whole + rest and np.isfinite(value) else None


def parse_all(cells: Sequence[str], decimal: str) -> tuple[np.ndarray, int | None]:
    """Return the cells' values, and the position of the first that is no number, if any."""
    text, (mark, other) = "\n".join(cells), _MARKS[decimal]
    if other not in text and "_" not in text:
        try:
            values = np.array(
                [cell or "nan" for cell in text.replace(mark, ".").split("\n")], float
            )
            if len(values) == len(cells) and not np.isinf(values).any():
                return values, None
        except ValueError:
            pass
    found = [parse(cell, decimal) for cell in cells]
    return np.array(found, float), found.index(None) if None in found else None


def decimal_mark(cells: Sequence[str]) -> tuple[str, int | None]:
    """Return the mark that some cells use, and the position of one that leaves it open, if any."""
    doubt = None
    for position, cell in enumerate(cells):
        if "," not in cell and "." not in cell:
            continue
        fitting = [mark for mark in _MARKS if parse(cell, mark) is not None]
        if len(fitting) == 1:
            return fitting[0], None
        # Whole numbers beside "1.234" suggest groups of thousands, and so does any comma.
        if fitting and doubt is None:
            is_plain = "," not in cell and not any(re.fullmatch(r"-?\d{3}", c) for c in cells)
            doubt = -1 if is_plain else position
    return "point", None if doubt == -1 else doubt
