"""Tests of reading tables of units and cycles, in the variants that users save."""

import numpy as np
import pytest

from steadfuse.errors import SteadfuseError
from steadfuse.files.fleets import FleetOptions, read_fleet

PLAIN_CSV = "unit,cycle,heat,flow\n1,1,20.5,3\n1,2,21.25,4\n2,1,19.5,5\n10,1,18.5,6\n10,2,18.75,7\n"


@pytest.fixture
def read_fleet_text(tmp_path):
    def read_fleet_text(text, notes=None, **layout):
        (tmp_path / "runs.csv").write_text(text)
        on_note = (notes if notes is not None else []).append
        return read_fleet(
            tmp_path / "runs.csv", FleetOptions(**{"expected_columns": ["heat", "flow"]} | layout), on_note=on_note
        )

    return read_fleet_text


def summarise_fleet(fleet):
    return [
        (name, history.cycles.tolist(), {sensor: values.tolist() for sensor, values in history.readings.items()})
        for name, history in fleet.items()
    ]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace("unit,cycle,heat,flow", "Engine No,Time in cycles,HEAT,Flow"),
        "Test cell 4\n\n" + PLAIN_CSV.replace("\n2,", "\n,,,\n2,") + "Total,,98.5,25\n",
        "unit,cycle,heat,flow\n10,2,18.75,7\n2,1,19.5,5\n1,2,21.25,4\n10,1,18.5,6\n1,1,20.5,3\n1,1,20.5,3\n",
        PLAIN_CSV.replace("\n10,", "\n10.0,"),
        PLAIN_CSV + "Total,7,98.5,25\n",
        "".join(f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(PLAIN_CSV.splitlines())),
        "".join(
            f"{line},{f'2026-03-1{index}' if index else 'date'}\n" for index, line in enumerate(PLAIN_CSV.splitlines())
        ),
    ],
    ids=["plain", "semicolons", "other names", "title and total", "shuffled", "floats", "sums", "rows", "dates"],
)
def test_read_fleet_accepts_table_variants(read_fleet_text, text):
    assert summarise_fleet(read_fleet_text(text)) == [
        ("1", [1, 2], {"heat": [20.5, 21.25], "flow": [3, 4]}),
        ("2", [1], {"heat": [19.5], "flow": [5]}),
        ("10", [1, 2], {"heat": [18.5, 18.75], "flow": [6, 7]}),
    ]


def test_label_columns_are_not_readings(read_fleet_text):
    fleet = read_fleet_text(
        "unit,cycle,heat,RUL,Failed,Fault class\na,1,2.5,9,no,leak\na,2,-9999,8,no,\nb,1,3.5,0,yes,wear\n"
    )
    first = fleet["a"]
    assert (list(first.readings), first.remaining_cycles.tolist(), first.labels) == (["heat"], [9, 8], ["leak", ""])
    assert (first.has_failed, fleet["b"].has_failed) == (False, True)
    assert np.isnan(first.readings["heat"][1])


@pytest.mark.parametrize("variant", ["KÜHLER 1", "Kühler\xa01", "Ku\u0308hler  1", "Kühler 1.", "Kühler \uff11"])
def test_unit_and_class_spellings_are_merged(read_fleet_text, variant):
    rows = [f"{name},{cycle},{cycle},{name}" for cycle, name in enumerate([variant, "Kühler 1", "Kühler 1"])]
    fleet = read_fleet_text("\n".join(["unit,cycle,heat,class", *rows]))
    assert {name: history.labels for name, history in fleet.items()} == {"Kühler 1": ["Kühler 1"] * 3}


def test_unit_name_with_thousands_separator_stays_distinct(read_fleet_text):
    assert sorted(read_fleet_text('unit,cycle,heat\n1,1,2.5\n"1,000",2,3.5\n')) == ["1", "1,000"]


def test_rul_is_filled_from_one_row_and_missing_rul_needs_failed_flag(read_fleet_text):
    table = "unit,cycle,heat,rul,failed\na,1,2,,\na,4,3,7,\na,5,3,,\nb,1,2,,\nb,2,3,,yes\n"
    stated, failed = read_fleet_text(table).values()
    assert (stated.remaining_cycles.tolist(), failed.remaining_cycles, failed.has_failed) == ([10, 7, 6], None, True)
    assert not read_fleet_text("unit,cycle,heat,rul\na,1,2,0\nb,1,2,\n")["b"].has_failed


def test_text_cell_is_nan_with_note(read_fleet_text):
    notes = []
    assert np.isnan(read_fleet_text(PLAIN_CSV.replace("19.5", "about 19"), notes)["2"].readings["heat"]).all()
    assert notes == ["'heat' holds text, such as 'about 19', which counts as no reading."]


def test_unit_and_cycle_columns_can_be_specified(read_fleet_text):
    fleet = read_fleet_text(PLAIN_CSV.replace("unit,cycle", "pump,day"), unit_column="pump", cycle_column="day")
    assert summarise_fleet(fleet) == summarise_fleet(read_fleet_text(PLAIN_CSV))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_CSV.replace("unit", "pump"), "name it with --unit-column. The columns are 'pump', 'cycle'"),
        (PLAIN_CSV + "2,1,30.5,5\n", "unit 2 has cycle 1 twice"),
        (PLAIN_CSV.replace("\n1,2", "\n,2"), "data row 2 names no unit"),
        ("unit,cycle\n1,1\n1,2\n", "no column of readings"),
        ("unit,cycle,heat\n1,2026-03-14,1\n1,2026-03-15,2\n", "'cycle' must hold numbers"),
        ("unit,cycle,heat,sample rate\n1,1,1,100\n1,2,2,200\n", "unit 1 needs one sample rate"),
    ],
)
def test_read_fleet_error_names_cause(read_fleet_text, text, message):
    with pytest.raises(SteadfuseError, match=f"runs.csv: .*{message}"):
        read_fleet_text(text)
