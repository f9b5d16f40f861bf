"""The CSV export of a Keysight B1500, in which each row starts with a word that says what it is."""

from pathlib import Path

from jaxanalog._src.fit.files.headers import folded
from jaxanalog._src.fit.files.sheet_cells import Rows


def is_export(rows: Rows) -> bool:
    """Return whether some rows are such an export."""
    return {"dataname", "datavalue"} <= {cells[0].lower() for _, cells in rows}


def table(path: Path, rows: Rows) -> Rows:
    """Return the `DataName` row and the `DataValue` rows, whose columns keep their numbers.

    The first column numbers the runs, if there are several. Each record is a run, and so is each
    step of a secondary sweep, which has `Dimension1` rows.
    """
    header, data = None, []
    run = count = length = 0
    for number, (tag, *cells) in rows:
        if (tag := folded(tag)) == "dimension1" and cells and cells[0].isdecimal():
            length = int(cells[0])
        elif tag == "dataname":
            header, count = header or (number, cells), 0
            if list(filter(None, cells)) != list(filter(None, header[1])):
                raise ValueError(
                    f"{path}, row {number}: its record has other columns than that of row"
                    f" {header[0]}; export each test to a file of its own"
                )
        elif tag == "datavalue" and header:
            run += count == 0
            count = (count + 1) % length if length else 1
            data.append((number, run, cells))
    assert header is not None
    return [
        (header[0], ["Run" * (run > 1), *header[1]]),
        *((number, [f"run {own}" * (run > 1), *cells]) for number, own, cells in data),
    ]
