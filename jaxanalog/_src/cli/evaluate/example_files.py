"""Reading what a model is evaluated on: labelled texts, a plain text, or folders of images."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxanalog._src.base import checks, text_files

_LABELS = ("label", "labels", "class", "target", "category", "sentiment")
_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence")),
    *(("question1", "question2"), ("text1", "text2")),
    *(("sentence",), ("text",), ("review",), ("content",)),
)
"""The usual names of the columns of texts, pairs first."""
_TITLE_ROWS = 10
"""The most rows that may stand above a header."""
_IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
Row = tuple[int, list[str]]
"""A line's number, and its cells."""


class Example(NamedTuple):
    """One text, a pair of texts or an image's file, and the number of its class."""

    content: tuple[str, ...] | Path
    label: int


def read_text(path: Path) -> str:
    """Return a file's text, with plain line ends. Refuse one that has none."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but this model takes text; name a file")
    text = text_files.decode(path.read_bytes())[0].replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError(
            f"{path} has a NUL, so it is packed, a workbook, or UTF-16 without a byte-order mark;"
            " save it as text in UTF-8"
        )
    if not text.strip():
        raise ValueError(f"{path} is empty; name a file that has examples")
    return text


class Labels:
    """A model's classes, which a file may give by name or by number."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self._numbers: dict[str, set[int]] = {}
        for number, name in names.items():
            self._numbers.setdefault(self._plain(name), set()).add(number)
        whole = set(self._numbers)
        for number, name in names.items():  # ImageNet's are lists, such as "tabby, tabby cat".
            for part in set(map(self._plain, name.split(","))) - whole:
                self._numbers.setdefault(part, set()).add(number)
        if not any(name.isdecimal() for name in whole):
            self._numbers |= {str(number): {number} for number in names}

    @staticmethod
    def _plain(name: str) -> str:
        """Return a label as it is compared. A spreadsheet may have made "1.0" or "01" of "1"."""
        plain = " ".join(name.replace("_", " ").casefold().split())
        whole, _, fraction = plain.replace(",", ".").partition(".")
        return str(int(whole)) if whole.isdecimal() and not fraction.strip("0") else plain

    def __contains__(self, label: str) -> bool:
        return self._plain(label) in self._numbers

    def number(self, label: str, place: str) -> int:
        """Return the number of a label's class. `place` says where the label stands."""
        found = sorted(self._numbers.get(self._plain(label), ()))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{place}: the label {label!r} names the classes {found}; use a number"
            )
        listed = ", ".join(f"{n} ({name})" for n, name in sorted(self._names.items())[:12])
        more = ", ..." * (len(self._names) > 12)
        raise ValueError(
            f"{place}: the model lacks the label {label!r}; its labels are {listed}{more}"
        )


def _rows(text: str, delimiter: str, quoting: int) -> list[Row]:
    """Return the rows that are not empty. Raise `csv.Error` for quotes that make no sense."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, row) for line, row in rows if any(row)]


def _table(path: Path, text: str, delimiter: str) -> list[Row]:
    """Return a table's rows. With tabs, a quote is text unless it is a spreadsheet's own."""
    literal = _rows(text, delimiter, csv.QUOTE_NONE)
    try:
        quoted = _rows(text, delimiter, csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if delimiter == "\t":
            return literal
        raise ValueError(
            f"{path} has a stray quote ({error}); double it, or save the file as TSV"
        ) from None
    is_even = len({max(i for i, cell in enumerate(row) if cell) for _, row in literal}) == 1
    return literal if delimiter == "\t" and is_even and len(quoted) < len(literal) else quoted


def _header(text: str, names: Sequence[str]) -> tuple[str, int] | None:
    """Return the delimiter, and the number of the first line that has a cell with such a name."""
    for number, line in enumerate(text.split("\n")[:_TITLE_ROWS]):
        for delimiter in "\t" if "\t" in line else ",;|":
            cells = [cell.strip().strip('"').strip().casefold() for cell in line.split(delimiter)]
            if len(cells) > 1 and not set(names).isdisjoint(cells):
                return delimiter, number
    return None


def labelled_texts(
    path: Path, labels: Labels, text_columns: Sequence[str] | None, label_column: str | None
) -> list[Example]:
    """Return the examples of a TSV or CSV file. Without a header, it has a text and a label."""
    text, names = read_text(path), [label_column.casefold()] if label_column else _LABELS
    if found := _header(text, names):
        lines = text.split("\n")
        (_, header), *rows = _table(path, "\n".join([""] * found[1] + lines[found[1] :]), found[0])
        label, texts = _columns(path, header, names, text_columns)
    else:
        rows = [] if text_columns or label_column else _without_header(path, text, labels)
        if not rows:
            raise ValueError(
                f"{path} has no column {names[0]!r}, and is no list of a text and one of the"
                " model's labels; give it a header, and name its columns with --text-column and"
                " --label-column"
            )
        header, label = rows[0][1], int(rows[0][1][1] in labels)
        texts = [1 - label]
    if not rows:
        raise ValueError(f"{path} has a header and no examples; name a file that has some")
    examples = []
    for line, row in rows:
        place = f"{path}, line {line}"
        if row == header and found:  # Files that were joined repeat their header.
            continue
        if len(row) <= max(label, *texts) or any(row[len(header) :]):
            raise ValueError(
                f"{place}: it has {len(row)} cells, and the first line {len(header)}; put quotes"
                " around a text that has the delimiter in it"
            )
        examples.append(Example(tuple(row[i] for i in texts), labels.number(row[label], place)))
    for number in texts:
        if not any(
            letter.isalpha()
            for _, row in rows
            if row != header or not found
            for letter in row[number]
        ):
            raise ValueError(
                f"{path} has no words in column {number + 1}; name the column of the texts with"
                " --text-column"
            )
    return examples


def _without_header(path: Path, text: str, labels: Labels) -> list[Row]:
    """Return the rows of a file whose first row is a text and a label, or else no rows."""
    first = text.strip().partition("\n")[0]
    for delimiter in "\t,;|":
        cells = next(csv.reader([first], delimiter=delimiter))
        if len(cells) == 2 and any(cell in labels for cell in cells):
            return _table(path, text, delimiter)
    return []


def _columns(
    path: Path, header: list[str], label_names: Sequence[str], given: Sequence[str] | None
) -> tuple[int, list[int]]:
    """Return the numbers of the label's column, and of the texts' columns."""
    names = [name.casefold() for name in header]
    label = next((names.index(name) for name in label_names if name in names), 0)
    if given:
        wanted = [checks.choice("--text-column", name.casefold(), options=names) for name in given]
    else:
        others = [name for i, name in enumerate(names) if name and i != label]
        wanted = next((list(pair) for pair in _TEXTS if set(pair) <= set(names)), others)
    if len(wanted) != 1 and not (len(wanted) == 2 and (given or tuple(wanted) in _TEXTS)):
        raise ValueError(
            f"{path} has the columns {', '.join(header)}; name the one with the text, or the two"
            " of a pair, with --text-column"
        )
    for name in (name for name in (names[label], *wanted) if names.count(name) > 1):
        raise ValueError(f"{path} has two columns {name!r}; rename one")
    return label, list(map(names.index, wanted))


def labelled_images(folder: Path, labels: Labels) -> list[Example]:
    """Return the images in a folder that has a folder for each class. Hidden files do not count."""
    if not folder.is_dir():
        raise ValueError(
            f"{folder} is no folder; name one that has a folder of images for each class"
        )
    examples = []
    walk = os.walk(folder, followlinks=True)
    for path in sorted(Path(parent, name) for parent, _, names in walk for name in names):
        parts = path.relative_to(folder).parts
        if any(part.startswith((".", "__MACOSX")) for part in parts):
            continue
        if path.suffix.lower() in (".heic", ".avif"):
            raise ValueError(f"{path} is in a format that cannot be read; save it as JPEG or PNG")
        if path.suffix.lower() in _IMAGES:
            if len(parts) == 1:
                raise ValueError(
                    f"{path} has no class; move it into a folder with its label's name"
                )
            examples.append(Example(path, labels.number(parts[0], str(folder / parts[0]))))
    if not examples:
        raise ValueError(f"{folder} has no images; give it a folder of them for each class")
    return examples
