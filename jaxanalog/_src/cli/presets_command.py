"""`jaxanalog presets`."""

import argparse

from jaxanalog import TileConfig, aihwkit
from jaxanalog._src.base import checks, toml_files
from jaxanalog._src.base.text_table import as_text
from jaxanalog._src.cli import config_file
from jaxanalog._src.storage import config_tables as tables
from jaxanalog._src.tile import presets
from jaxanalog.memories import Memory

HELP = "list the presets, or show one"
DESCRIPTION = """\
List the presets, or print one as a config file. In Python they are values in ja.presets.

examples:
  jaxanalog presets ecram > device.toml
  jaxanalog run --set device.preset=ecram
  jaxanalog run --set aihwkit=TikiTakaEcRamPreset"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("name", nargs="?", metavar="NAME", help="one of ours, or of aihwkit's")
    parser.add_argument("--aihwkit", action="store_true", help="list aihwkit's, in place of ours")


def _table(name: str) -> str:
    value = getattr(presets, name)
    return (
        "tile"
        if isinstance(value, TileConfig)
        else "memory"
        if isinstance(value, Memory)
        else "device"
    )


def run(options: argparse.Namespace) -> None:
    """Print the list, or the preset."""
    theirs = aihwkit.preset_names()
    about = {name: presets.description(name) for name in presets.__all__}
    if options.name is None:
        rows = [[name, _table(name), about[name].partition("\n")[0]] for name in about]
        listed = as_text([["name", "table", "what it is"], *rows], left=(0, 1, 2))
        print("\n".join(theirs) if options.aihwkit else listed)
        return
    name = checks.choice(
        "NAME", options.name, options=[*theirs, *about] if not options.aihwkit else theirs
    )
    if name in theirs:
        settings = config_file.tables_of(config_file.load(None, [f"aihwkit={name}"]))
        print(toml_files.dumps(settings), end="")
        return
    print(*(f"# {line}".rstrip() for line in about[name].splitlines()), sep="\n", end="\n\n")
    print(toml_files.dumps({_table(name): tables.changed(getattr(presets, name))}), end="")
