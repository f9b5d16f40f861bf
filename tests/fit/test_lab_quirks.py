"""What instruments and spreadsheets put among the readings does not change the trace."""

import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import refused

import jaxanalog as ja

UP, DOWN = 50 - 40 * 0.9 ** np.arange(30), 10 + 38 * 0.88 ** np.arange(1, 31)
TRACE, WAYS = np.r_[UP, DOWN], np.repeat([1, -1], 30)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(header, *columns, name="data.csv"):
    rows = [*([header.split(",")] if header else []), *zip(*map(list, columns), strict=True)]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(name)
    else:
        mark = "\t" if name.endswith(".tsv") else ","
        Path(name).write_text("".join(mark.join(map(str, row)) + "\n" for row in rows), "utf-8")
    return name


def assert_is_the_trace(data, number=0, scale=1):
    np.testing.assert_allclose(data.readings[number], scale * TRACE)
    assert data.directions[number][1:].tolist() == WAYS[1:].tolist()


@pytest.mark.parametrize("name", ["data.csv", "data.tsv", "data.xlsx"])
@pytest.mark.parametrize("blank", ["n/a", "N/A", "#DIV/0!", "#N/A", "#VALUE!"])
@pytest.mark.parametrize("is_numbered", [True, False])
def test_a_spreadsheets_blank_is_a_pulse_without_a_reading(name, blank, is_numbered):
    columns = [range(30), [*UP[:5], *[blank] * 4, *UP[9:]]][not is_numbered :]
    data = ja.fit.read_pulses(saved("pulse," * is_numbered + "G (uS)", *columns, name=name))
    np.testing.assert_allclose(data.readings[0], [*UP[:5], *[np.nan] * 4, *UP[9:]])
    assert "pulses without a reading: 0 by their numbers, 4 blank cells" in data.notes


@pytest.mark.parametrize("bad", ["ovl", "err", "inf", 9.91e37, 0, -3.5])
def test_one_failed_reading_is_left_out_and_counted(bad):
    ohms = list(1e6 / TRACE)
    data = ja.fit.read_pulses(saved("dir,R (ohm)", WAYS, [*ohms[:7], bad, *ohms[8:]]))
    np.testing.assert_allclose(data.readings[0], [*TRACE[:7], np.nan, *TRACE[8:]])
    assert any(note.startswith("bad readings left out: 1, from row 9") for note in data.notes)
    with refused("row 9: .* 5 readings are as bad"):
        ja.fit.read_pulses(saved("dir,R (ohm)", WAYS, [*ohms[:7], *[bad] * 5, *ohms[12:]]))


@pytest.mark.parametrize("name", ["data.csv", "data.xlsx"])
def test_gzip_opens(name):
    packed = gzip.compress(Path(saved("G (uS)", TRACE, name=name)).read_bytes())
    Path("data.gz").write_bytes(packed)
    assert_is_the_trace(ja.fit.read_pulses("data.gz"))
    Path("data.gz").write_bytes(packed[:-30])
    with refused("data.gz cannot be unpacked"):
        ja.fit.read_pulses("data.gz")


def test_columns_go_by_ranges_too():
    path = saved("", np.arange(60) / 7, [0.1] * 60, *(TRACE * (1 + k / 100) for k in range(4)))
    data = ja.fit.read_pulses(path, columns=["3-5", 6], unit="uS")
    assert len(data.readings) == 4
    for k in range(4):
        assert_is_the_trace(data, k, 1 + k / 100)
    for wrong in ("3-7", "5-3", "0-2"):
        with refused(f"--columns is '{wrong}'; give a rising range within 1-6"):
            ja.fit.read_pulses(path, columns=wrong)


@pytest.mark.parametrize(
    ("unit", "ohms"),
    [("mOhm", 1e-3), ("mΩ", 1e-3), ("milliohm", 1e-3), ("MOhm", 1e6), ("MΩ", 1e6), ("mohm", 1e6)],
)
def test_milliohms_are_not_megaohms(unit, ohms):
    values = 1e6 / TRACE / ohms
    assert_is_the_trace(ja.fit.read_pulses(saved(f"R ({unit})", values)))
    assert_is_the_trace(ja.fit.read_pulses(saved("R", values), unit=unit))


@pytest.mark.parametrize(("unit", "size"), [("mohm", 1e9), ("MOHM", 1e9), ("mOhm", 1e3)])
def test_a_doubt_between_them_is_settled_by_the_option(unit, size):
    path = saved(f"R ({unit})", size / TRACE)
    with refused("give --unit mOhm or --unit MOhm"):
        ja.fit.read_pulses(path)
    assert_is_the_trace(ja.fit.read_pulses(path, unit="mOhm"), scale=1e9 / size)
    assert_is_the_trace(ja.fit.read_pulses(path, unit="MOhm"), scale=1 / size)


@pytest.mark.parametrize("options", [{}, {"read_voltage": 0.05}])
def test_rows_at_rest_are_no_reads(options):
    volts = np.c_[2 * WAYS, [0] * 60, [0.05] * 60].ravel()
    amperes = np.c_[1.5e-3 * WAYS, [-1e-6] * 60, 0.05e-6 * TRACE].ravel()
    data = ja.fit.read_pulses(saved("Voltage (V),Current (A)", volts, amperes), **options)
    np.testing.assert_allclose(data.readings[0][np.isfinite(data.readings[0])], TRACE)
    assert repr(data).endswith("29 pulses up and 30 down)")


def test_a_high_first_reading_hides_no_turn():
    down, up = 1 + 9 * 0.8 ** np.arange(40), 12 - 11 * 0.95 ** np.arange(1, 41)
    data = ja.fit.read_pulses(saved("Pulse,G (uS)", range(81), np.r_[150, down, up]))
    assert data.directions[0][1:].tolist() == [-1] * 40 + [1] * 40


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_a_short_ramp_at_an_end_keeps_its_direction(order):
    down, up = 5 + 5 * 0.6 ** np.arange(10), 5.05 + 1.8 * np.arange(1, 11)
    data = ja.fit.read_pulses(saved("G (uS)", np.r_[down, up][::order]))
    assert data.directions[0][1:].tolist() == [order * way for way in [-1] * 9 + [1] * 10][::order]


def test_a_b1500_export_has_its_header_in_the_dataname_row():
    settings = "SetupTitle, Pulses\nTestParameter, Channel.IName, I1, I2\nDimension1, 60, 60\n"
    rows = "".join(f"DataValue, {n / 10}, {g * 1e-7:.12E}\n" for n, g in enumerate(TRACE))
    record = f"{settings}DataName, Time, I1\n{rows}"
    Path("data.csv").write_text(2 * record)
    data = ja.fit.read_pulses("data.csv", unit="A", read_voltage=0.1)
    for number in (0, 1):
        assert_is_the_trace(data, number)
    Path("data.csv").write_text(record + record.replace("Time, I1", "Time, I2"))
    with refused("its record has other columns"):
        ja.fit.read_pulses("data.csv", unit="A", read_voltage=0.1)


@pytest.mark.parametrize("allow_stuck", [False, True])
def test_a_constant_column_is_no_stuck_device(allow_stuck):
    path = saved("", 1.5 * WAYS, [0.1] * 60, 1e-7 * TRACE, 1.1e-7 * TRACE)
    data = ja.fit.read_pulses(path, unit="A", read_voltage=0.1, allow_stuck=allow_stuck)
    assert len(data.readings) == len(set(data.devices)) == 2
    assert_is_the_trace(data, 1, 1.1)
    assert "column 2 is constant, at 0.1, and is left out" in data.notes


@pytest.mark.parametrize("blank", ["", "n/a", "#DIV/0!"])
def test_a_blank_does_not_turn_nameless_pulses_into_readings(blank):
    data = ja.fit.read_pulses(saved("", [blank, *1.5 * WAYS[1:]], TRACE), unit="uS")
    assert len(data.readings) == 1
    assert_is_the_trace(data)


def test_columns_that_cycle_between_other_bounds_are_not_taken_for_one_device():
    cycles = np.tile(TRACE, 2)
    assert len(ja.fit.read_pulses(saved("G1 (uS),G2 (uS)", cycles, 1.1 * cycles)).readings) == 2
    path = saved("G1 (uS),G2 (uS)", cycles, 2 * cycles)
    with refused("column 'G1 .uS.' lies apart.*--device-per"):
        ja.fit.read_pulses(path)
    for part, count in [("column", 2), ("all", 1)]:
        assert len(set(ja.fit.read_pulses(path, device_per=part).devices)) == count
