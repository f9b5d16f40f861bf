"""The text of a file that a person, an editor or a spreadsheet saved."""

import codecs


def decode(raw: bytes) -> tuple[str, str]:
    """Return the text in a file's bytes, and the name of its encoding.

    A byte-order mark decides, as in Excel's "Unicode text" and in what PowerShell's `>` writes.
    Otherwise the text is UTF-8, or else Windows-1252, as in Excel's plain CSV. Latin-1 takes any
    bytes, so the library never goes on to a statistical guess, which could change a unit.
    """
    from bs4 import UnicodeDammit  # Imported here, since most programs read no such file.

    if raw in (b"", codecs.BOM_UTF8):  # The library would log that it has replaced characters.
        return "", "utf-8"
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", "latin-1"])
    return decoded.unicode_markup or "", decoded.original_encoding or ""
