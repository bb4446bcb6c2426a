import csv
import datetime
import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions, read_recording
from steadfuse.files.formats import delimited
from steadfuse.files.formats.table import MAX_TEXT_BYTES
from steadfuse.files.reader import read_file
from steadfuse.files.values.compact_storage import CompactArray

ROWS = ["2024-01-15 10:00:00,1.5,20", "2024-01-15 10:00:01,-2.25,21", "2024-01-15 10:00:02,3,22"]
BODY = "\n".join(ROWS) + "\n"
PLAIN_CSV = "time,flow,temp\n" + BODY
EXPECTED = {"flow": [1.5, -2.25, 3], "temp": [20, 21, 22]}
DETERMINISTIC_SETTINGS = settings(
    derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None
)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.encode("utf-16"),
        PLAIN_CSV.encode("utf-8-sig"),
        gzip.compress(PLAIN_CSV.encode(), mtime=0),
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
        "Pump report\n\nExported,2024-02-01 08:00\nOperator,Ann\n" + PLAIN_CSV,
        "Pump report,,\n2024-02-01 08:00,,\n,,\n" + PLAIN_CSV,
        "Line 1,Pump,Pump\n" + PLAIN_CSV,
        "# " + PLAIN_CSV,
        "time,flow,temp\n,l/s,°C\n" + BODY,
        PLAIN_CSV + "Total,2.25,63\n,,\n",
        PLAIN_CSV + "Exported 2024-02-01\nPage 1 of 1\n3 rows\n",
        PLAIN_CSV + PLAIN_CSV,
        PLAIN_CSV + "2024-01-15 10:00:03,4",
        PLAIN_CSV.replace("\n", ",\n").replace("temp,", "temp"),
        PLAIN_CSV.replace(" ", "T").replace(",", "   "),
        PLAIN_CSV.replace("-2.25", "−2.25").replace(",21", ",21 °C"),
        "time,flow,temp,note\n" + BODY.replace("\n", ',"checked,\nfine"\n'),
        'time,"flow\n",temp\n"' + BODY.replace(",", '\n",', 1),
        '"Pump report\nline 2"\n"Pipe of 2 inches\n' + PLAIN_CSV,
    ],
    ids=lambda content: repr(content[:20]),
)
def test_table_variants_give_same_values(read_values, content):
    assert read_values(content) == EXPECTED


def test_header_cell_may_contain_line_break(read_content):
    recording = read_content(f'time,"flow \n(l/s)",temp at 2" pipe\n{BODY}')
    assert [(name, signal.unit) for name, signal in recording.items()] == [
        ("flow (l/s)", "l/s"),
        ('temp at 2" pipe', ""),
    ]


@settings(DETERMINISTIC_SETTINGS, max_examples=120)
@given(
    numbers=st.lists(st.integers(-(10**6), 10**6), min_size=3, max_size=30),
    name=st.sampled_from(["flow", "Wärme [°C]", 'a "b", c', "x/y #1", "=1+1", "débit; µ"]),
    separator=st.sampled_from(",;\t|"),
    decimal_separator=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    time_format=st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"]),
    title=st.sampled_from(["", "Pump 7\r\n\r\n"]),
    direction=st.sampled_from([1, -1]),
)
def test_csv_dialects_give_same_signal(
    read_content, numbers, name, separator, decimal_separator, encoding, quoting, time_format, title, direction
):
    times = [datetime.datetime(2024, 1, 15, 23) + datetime.timedelta(minutes=7 * n) for n in range(len(numbers))]
    rows = [
        (time.strftime(time_format), f"{n / 100:.2f}".replace(".", decimal_separator))
        for time, n in zip(times, numbers, strict=True)
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("time", name), *rows[::direction]])
    signal = read_content((title + text.getvalue()).encode(encoding), keep_codes=True)[name]
    assert signal.time.astype("datetime64[us]").tolist() == times
    assert signal.value.tolist() == [n / 100 for n in numbers]


@settings(DETERMINISTIC_SETTINGS, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 140), st.sampled_from([*',;"\n -:./9e\0é', "", "time"])), max_size=6))
def test_corrupt_file_gives_valid_recording_or_error(read_content, edits):
    text = PLAIN_CSV
    for index, replacement in edits:
        text = text[:index] + replacement + text[index + 1 :]
    try:
        recording = read_content(text)
    except SteadfuseError as error:
        assert "export [1].csv" in str(error)
        return
    for signal in recording.values():
        assert len(signal.time) == len(signal.value) > 0
        assert (np.diff(signal.time) > 0).all() and not np.isinf(signal.value).any()


def test_late_block_determines_date_order(read_content, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_LENGTH", 300)
    days = pd.date_range("2024-01-01", periods=60, freq="6h")
    rows = [f"{day:%d/%m/%Y %H:%M},{n}{',' * (n % 7 == 0)}\n" for n, day in enumerate(days)]
    signal = read_content("time,level\n" + "".join(rows))["level"]
    assert signal.time.tolist() == days.as_unit("us").asi8.tolist()
    assert signal.value.tolist() == list(range(60))


def test_units_are_read_from_unit_row_or_header(read_content):
    assert [signal.unit for signal in read_content("time,flow,temp\n,l/s,[°C]\n" + BODY).values()] == ["l/s", "°C"]
    assert [signal.unit for signal in read_content("time,flow (m3/h),CO(GT)\n" + BODY).values()] == ["m3/h", ""]


def test_duplicate_names_are_disambiguated(read_values):
    assert list(read_values("time,temp,temp\n" + BODY)) == ["temp", "temp (2)"]
    assert list(read_values(",Pump,Motor\ntime,temp,temp\n" + BODY)) == ["Pump temp", "Motor temp"]


@pytest.mark.parametrize("name", ["Δp", "Ω", "€", "ÄÖÜ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_unicode_name_is_not_decoded_as_cp1252(read_content, name, encoding):
    assert list(read_content(f"# time,{name}\n1,2\n2,3\n".encode(encoding))) == [name]


def test_utf8_character_may_span_blocks(read_content, monkeypatch):
    content = PLAIN_CSV.replace("flow", "Wärme").replace(",22", ",22 °C").encode()
    monkeypatch.setattr(delimited, "BLOCK_LENGTH", content.index("°".encode()) + 1)
    assert list(read_content(content)) == ["Wärme", "temp"]


def test_encoding_option_overrides_detection(read_values):
    assert list(read_values(PLAIN_CSV.replace("flow", "Расход").encode("cp1251"), encoding="cp1251")) == [
        "Расход",
        "temp",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("time,flow\n", "no rows of data"),
        ('{"time": 1, "flow": 2}\n', "JSON"),
        (bytes(range(256)) * 9, "not CSV"),
        (b"PAR1 cut short", "Parquet"),
        (b"PK\x03\x04 cut short", "workbook"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-12], "gzip"),
        (PLAIN_CSV.replace(".", ",").replace(",3,", ",3,0,"), "decimal comma"),
        (PLAIN_CSV.replace("-2.25", '"-2.25'), "quotes in line 3"),
        (PLAIN_CSV + "time,temp,flow\n" + BODY, "header with other columns"),
        ('time,flow\n1,"1,234"\n2,"1,250"\n', "--decimal"),
        ("time,flow\n1,955\n2,980\n3,999\n4,1.046\n", "--decimal"),
        ("time,power\n1,950 W\n2,1.2 kW\n", "mixes W and kW"),
    ],
    ids=lambda item: repr(item[:20]),
)
def test_read_error_names_cause(read_content, content, cause):
    with pytest.raises(SteadfuseError, match=cause):
        read_content(content)


def test_decimal_separator_determines_thousands_separator(read_values):
    text = 'time,flow\n1,"1,234"\n2,"1,250"\n'
    assert read_values(text, decimal="point") == {"flow": [1234, 1250]}
    assert read_values(text, decimal="comma") == {"flow": [1.234, 1.25]}
    assert read_values("time;a;b\n1;1.234;0,5\n2;1.250;1.000,5\n") == {"a": [1234, 1250], "b": [0.5, 1000.5]}


def test_missing_or_oversized_file_is_rejected(tmp_path):
    with pytest.raises(SteadfuseError, match="No such file"):
        read_recording(tmp_path / "absent.csv")
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(SteadfuseError, match="limit is 4,000,000,000"):
        read_recording(tmp_path / "huge.csv")


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        workbook.add_worksheet("About").write(0, 0, "Exported by the historian")
        for name in sheets:
            sheet = workbook.add_worksheet(name)
            sheet.write_row(2, 1, ["Date", "Time", name])
            for row, (day, hour, value) in enumerate([(1, 23, 1.234), (2, 0, "n/a"), (2, 1, 5)], 3):
                sheet.write_row(row, 1, [datetime.date(2024, 2, day), datetime.time(hour), value])


def test_workbook_sheet_with_data_is_selected(tmp_path):
    write_workbook(tmp_path / "one.xlsx", ["flow"])
    signal = read_recording(tmp_path / "one.xlsx")["flow"]
    assert np.array_equal(signal.value, [1.234, np.nan, 5], equal_nan=True)
    assert signal.time.tolist() == pd.date_range("2024-02-01 23:00", periods=3, freq="h", unit="us").asi8.tolist()


def test_several_data_sheets_require_sheet_option(tmp_path):
    write_workbook(tmp_path / "two.xlsx", ["flow", "temp"])
    with pytest.raises(SteadfuseError, match="--sheet"):
        read_recording(tmp_path / "two.xlsx")
    assert list(read_recording(tmp_path / "two.xlsx", ReadOptions(sheet="temp"))) == ["temp"]


@pytest.mark.parametrize("index", [pd.date_range("1970-01-01 01:00", periods=3, freq="s", tz="Europe/Rome", unit="ns"),
                                   pd.to_timedelta([0, 1, 2], unit="s")])  # fmt: skip
def test_data_frame_index_is_used_as_time(index):
    recording = read_recording(pd.DataFrame({"flow": [1, None, 3], "on": [True, False, True], "7": [1, 2, 3]}, index))
    assert recording["flow"].time.tolist() == [0, 2_000_000]
    assert (recording["on"].value.tolist(), list(recording)) == ([1, 0, 1], ["flow", "on", "7"])


def test_wide_parquet_distinguishes_null_from_nan(tmp_path):
    flow = pa.array([1.5, None, np.nan, np.inf], pa.float32())
    pq.write_table(pa.table({"time": pa.array(range(4), pa.timestamp("ms")), "flow": flow}), tmp_path / "a")
    signal = read_recording(str(tmp_path / "a"))["flow"]
    assert (signal.time.tolist(), np.isnan(signal.value).tolist()) == ([0, 2000, 3000], [False, True, True])
    assert (signal.time.dtype, signal.value.dtype) == (np.int64, np.float64)


def test_files_merge_by_sensor_and_later_file_wins(tmp_path):
    (tmp_path / "a").write_text(PLAIN_CSV)
    (tmp_path / "b").write_text("time,flow\n2024-01-15 09:00,7\n2024-01-15 10:00:02,8\n")
    recording = read_recording([tmp_path / "a", tmp_path / "b"])
    assert (recording["flow"].value.tolist(), list(recording)) == ([7, 1.5, -2.25, 8], ["flow", "temp"])


def test_elapsed_time_runs_are_concatenated():
    run = pa.table({"time": [0, 1, 2], "flow": [5, 6, 7]})
    assert read_recording([run, run])["flow"].value.tolist() == [5, 6, 7, 5, 6, 7]


def test_conflicting_units_are_rejected(tmp_path):
    for unit in "CF":
        (tmp_path / unit).write_text(f"time,flow,temp\n,,°{unit}\n" + BODY)
    with pytest.raises(SteadfuseError, match="°C in one file and in °F"):
        read_recording([tmp_path / "C", tmp_path / "F"])


@given(st.lists(st.lists(st.integers(-40_000, 40_000) | st.none()), max_size=3), st.sampled_from([1, 10, 1000, 7]))
def test_compact_array_round_trips(batches, scale):
    compact = CompactArray()
    batches = [np.array(batch, float) / scale for batch in batches]
    for batch in batches:
        compact.extend(batch)
    np.testing.assert_array_equal(compact.to_numpy(), np.concatenate([[], *batches]))


@pytest.fixture
def export_path(tmp_path):
    path = tmp_path / "export.csv"
    rows = [
        f"2026-03-14 09:{minute:02},{minute / 10},{-9999 if minute % 9 == 5 else minute % 4}" for minute in range(40)
    ]
    path.write_text("\n".join(["time,a,a", *rows]))
    return path


def test_compact_recording_equals_full_recording(export_path):
    full = read_recording(export_path)
    compact = read_file(export_path, is_compact=True).recording
    np.testing.assert_equal(dict(compact), full)
    assert np.isnan(list(full.values())[1].value).sum() == 4


def test_since_and_until_partition_file(export_path):
    split_time = "2026-03-14T09:10"
    parts = [
        read_recording(export_path, ReadOptions(timezone="Asia/Tokyo", **{key: split_time}))
        for key in ("until", "since")
    ]
    assert [len(next(iter(part.values())).time) for part in parts] == [10, 30]
    with pytest.raises(SteadfuseError, match="leave no reading"):
        read_recording(export_path, ReadOptions(since="2027-01-01"))
