"""Rows of text as a table, in a terminal and in a notebook. The first row is the header."""

import html
import re


def naturally(path: str) -> list[int | str]:
    """Return a key that sorts "layers/2" before "layers/10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def printable(text: str) -> str:
    """Return a user's text on one line, with its control characters escaped."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def as_text(cells: list[list[str]], left: tuple[int, ...] = ()) -> str:
    """Return aligned lines. Columns are flush right, except those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = ((c.ljust if i in left else c.rjust)(widths[i]) for i, c in enumerate(row))
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def as_html(cells: list[list[str]], notes: tuple[str, ...] = ()) -> str:
    """Return an HTML table, unless there are no cells, and a paragraph for each note."""

    def line(row: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

    rows = "".join(line(row, "td" if number else "th") for number, row in enumerate(cells))
    table = f"<table>{rows}</table>" if rows else ""
    return table + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
