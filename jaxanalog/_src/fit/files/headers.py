"""What a column's header says: its part in the measurement, its unit and its direction."""

import re
import unicodedata
from typing import NamedTuple

CONDUCTANCE, RESISTANCE, CURRENT, PLAIN = "conductance", "resistance", "current", "plain number"
QUANTITIES = (CONDUCTANCE, RESISTANCE, CURRENT)
VOLTAGE, TIME = "voltage", "time"

# Units are in small letters. No memory has megasiemens, and `_units` tells mOhm from MOhm.
_SMALL = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6}
_SMALL |= {"n": 1e-9, "nano": 1e-9, "p": 1e-12, "pico": 1e-12}
_LARGE = {"": 1.0, "k": 1e3, "kilo": 1e3, "m": 1e6, "meg": 1e6, "mega": 1e6, "g": 1e9}
_LARGE |= {"milli": 1e-3, "giga": 1e9}
_SYMBOLS = {
    CONDUCTANCE: (_SMALL, "s siemens mho"),
    RESISTANCE: (_LARGE, "ω ohm ohms"),
    CURRENT: (_SMALL, "a amp amps ampere amperes"),
    VOLTAGE: (_SMALL, "v volt volts"),
    TIME: (_SMALL, "s sec secs second seconds"),
}
UNITS = {
    kind: {prefix + name: size for prefix, size in prefixes.items() for name in names.split()}
    for kind, (prefixes, names) in _SYMBOLS.items()
}
for _size, _names in [(60, "min minutes"), (3600, "h hr hours"), (86400, "d day days")]:
    UNITS[TIME] |= dict.fromkeys(_names.split(), float(_size))
UNITS[PLAIN] = dict.fromkeys(
    ["none", "au", "arbu", "arbunits", "norm", "normalized", "1", "-"], 1.0
)

_WAYS = {
    1: "up set ltp pot potentiation potentiate increase inc rise + pos positive",
    -1: "down dn reset rst ltd dep depression depress decrease dec fall - neg negative",
    0: "read none rest wait idle",
}
WAYS = {word: way for way, words in _WAYS.items() for word in words.split()}

_ROLES = {
    "other": "temperature temp width duration compliance date comment comments note notes std sd"
    " sigma error err delta dg δg δ delay ig igate leakage",
    "target": "target wanted intended",
    CONDUCTANCE: "conductance conductances cond g leitwert",
    RESISTANCE: "resistance resistances res r impedance hrs lrs widerstand",
    CURRENT: "current currents curr i",
    TIME: "time t timestamp elapsed seconds",
    VOLTAGE: "voltage v volts amplitude bias",
    "direction": "direction dir polarity sign mode operation op phase type",
    PLAIN: "weight w value values reading programmed measured response",
    "device": "device dev cell dut id sample",
    "ramp": "cycle ramp sweep run trace repeat",
    "row": "row wl wordline",
    "column": "col column bl bitline",
    "pulse": "pulse pulses n no nr number index idx count step point # unnamed",
}


_DEVICE = re.compile(
    r"\b(?:(?:device|dev|cell|dut|sample)[\s_#-]*(\d[\da-z.-]*|[a-z]\d*\b)|d(\d+))"
)


class Header(NamedTuple):
    """A column's name, taken apart. `role` is None if the name says nothing.

    Columns of one series have the same `stem`: it lacks numbers, directions and units.
    """

    role: str | None
    unit: str | None
    way: int | None
    device: str | None
    is_read: bool
    stem: str


def folded(text: str) -> str:
    """Return text without the differences of case and of look-alike letters."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def unit_of(text: str) -> str:
    """Return a unit as `UNITS` spells it."""
    return re.sub(r"[\s.()\[\]]", "", folded(text))


def kinds_of(unit: str | None) -> list[str]:
    """Return what a unit can measure. "s" is both siemens and seconds."""
    return [kind for kind, units in UNITS.items() if unit in units]


def parse(name: str) -> Header:
    """Read a header such as "G_up (µS)", "Pulse #" or "device 3 / kOhm"."""
    text, unit = _apart(folded(name)), None
    if found := re.search(r"[(\[]([^)\]]*)[)\]]", text):
        if unit_of(found[1]) not in WAYS or found[1] == "-":
            text, unit = text.replace(found[0], " "), unit_of(found[1])
    elif (found := re.fullmatch(r"(.+?)(?:[/_,]|\s)+([^\W\d_]+)", text)) and kinds_of(found[2]):
        is_label = len(found[2]) == 1 and not set(_words(found[1])) & _MEASURED
        text, unit = (text, None) if is_label else (found[1], found[2])
    words = _words(text)
    role = next((role for role, known in _ROLES.items() if set(known.split()) & set(words)), None)
    number = _DEVICE.search(text)
    way = next((WAYS[word] for word in words if WAYS.get(word)), None)
    if (role == "device" and number) or (
        role in ("ramp", "pulse", "row", "column") and (way or _counts(text))
    ):
        role = None
    if role in (None, PLAIN, "pulse", "direction", "ramp", "device") and (kinds := kinds_of(unit)):
        if TIME in kinds and role is None and not (way or number) and _is_seconds(name):
            kinds = [TIME]
        is_width = role == "pulse" and TIME in kinds
        role = "other" if is_width else role if kinds[0] == PLAIN else kinds[0]
    stem = " ".join(
        word for word in words if not WAYS.get(word) and (len(word) > 1 or word in _MEASURED)
    )
    return Header(role, unit, way, number and (number[1] or number[2]), "read" in words, stem)


_MEASURED = {word for role in (*QUANTITIES, TIME, VOLTAGE) for word in _ROLES[role].split()}


def _is_seconds(name: str) -> bool:
    """Return whether a name's unit is "s" or "ms", beside capitals that show it is not "S"."""
    return name != name.lower() and bool(re.search(r"[\W_]m?s\W*$", name))


def _apart(text: str) -> str:
    """Put spaces into names such as "ReadResistance" and "Rset"."""
    text = re.sub(
        "resistance|conductance|current|voltage|(?<![a-z])meas(?=[vir]\\b)", r" \g<0> ", text
    )
    glued = "(?:re)?set|read|write|pulse|prog|meas|cell|dev|ds|on|off|up|down|lt[pd]|[km]?ohms?"
    return re.sub(rf"(?<![a-z])([griv])({glued})(?![a-z])", r"\1 \2", text).strip()


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", text)


def _counts(text: str) -> bool:
    """Return whether a name is one of a series, as "ramp 3" is."""
    return bool(re.search(r"\d", text)) and "unnamed" not in text
