"""Rows of text as a table, in a terminal and in a notebook. The first row is the header."""

import html


def as_text(cells: list[list[str]], left: tuple[int, ...] = ()) -> str:
    """Return aligned lines. Columns are flush right, but for those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = ((c.ljust if i in left else c.rjust)(widths[i]) for i, c in enumerate(row))
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def as_html(cells: list[list[str]], notes: tuple[str, ...] = ()) -> str:
    """Return a table, with paragraphs under it."""

    def line(row: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

    head, *rows = cells
    table = f"<table>{line(head, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
    return table + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
