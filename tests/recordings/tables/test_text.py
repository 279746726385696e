import numpy as np
import pytest
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError

CLEAN = "time,speed,load\n0.0,1.5,1200.5\n0.25,-2,1300\n0.5,3e-2,1400\n"
EXPECTED = {"speed": [1.5, -2, 0.03], "load": [1200.5, 1300, 1400]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("1300", "1.300"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("1300", '"1,300"'),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.split()),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join("".join(f"{cell:>9}" for cell in line.split(",")) + "\n" for line in CLEAN.split()),
    "negatives in brackets": CLEAN.replace(",-2", ",(2)"),
    "trailing minus": CLEAN.replace(",-2", ",2-"),
    "line break in the first row": 'time,note,speed,load\n0,"a\nb",1.5,1200.5\n.25,,-2,1300\n.5,,.03,1400\n',
    "padded": CLEAN.replace(",", " , "),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "title": "Run 3 of the left arm\nOperator:,Kim\n\n" + CLEAN,
    "padded title": "Left arm,,\n,,\n" + CLEAN,
    "comments": "# logger 2\n# " + CLEAN.replace("0.25", "# paused\n0.25"),
    "units row": CLEAN.replace("load\n", "load\ns,m/s,N\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last newline": CLEAN.strip(),
    "repeated header": CLEAN.replace("0.25", "time,speed,load\n0.25"),
    "text and order": 'load,note,time,speed\n1200.5,"a,\nb",0,1.5\n1300,ok,.25,-2\n1400,ok,.5,.03\n',
}


def read_text(directory, text, **options):
    (directory / "run.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return LoadedRecording(directory / "run.csv", **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_dialect_gives_the_same_data(tmp_path, form):
    table = read_text(tmp_path, FORMS[form])
    assert table.values == EXPECTED
    assert table.times["speed"] == [0, 0.25, 0.5]
    assert not table.warnings


def test_rostopic_timestamps_keep_nanosecond_precision(tmp_path):
    table = read_text(
        tmp_path, "%time,field.frame_id,field.x\n1575033823462017210,imu,1\n1575033823462017311,imu,2\n"
    )
    assert (table.times, table.values) == ({"field.x": [0, 101e-9]}, {"field.x": [1, 2]})


def test_plotjuggler_rows_are_sparse(tmp_path):
    table = read_text(tmp_path, "__time,/a/x[0],/b/y\n1746088877.0,1,\n1746088877.5,,7\n1746088879.0,2,\n")
    assert table.times == {"/a/x[0]": [0, 2], "/b/y": [0.5]}


def test_columns_may_be_numbered_or_unnamed(tmp_path):
    assert read_text(tmp_path, "time,0,1\n0.0,5,6\n0.1,7,8\n").values == {"0": [5, 7], "1": [6, 8]}
    assert read_text(tmp_path, ",time,^a.*$\n0,0.0,5\n1,0.1,7\n").values == {
        "unnamed 0": [0, 1],
        "^a.*$": [5, 7],
    }


def test_non_finite_values_are_missing_and_booleans_are_numbers(tmp_path):
    table = read_text(tmp_path, "t,a,on\n0,inf,True\n0.1,NaN,false\n0.2,N/A,TRUE\n0.3,-inf,\n0.4,4,False\n")
    assert (table.values, table.warnings) == ({"a": [4], "on": [1, 0, 1, 0]}, "")


@pytest.mark.parametrize(
    ("last", "warning"),
    [("0.75,4", "truncated"), ("0.75,4,5,6,7\n", "more cells"), ("#DIV/0!,4,5\n", "no valid time"),
     ("0.75,err,\n", "'err'")],
)  # fmt: skip
def test_invalid_row_emits_warning_and_others_are_read(tmp_path, last, warning):
    table = read_text(tmp_path, CLEAN + last)
    assert table.values == EXPECTED
    assert warning in table.warnings


def test_numbers_with_units_emit_warning(tmp_path):
    assert "'force' is skipped" in read_text(tmp_path, "t,a,force\n0,1,2.5 N\n0.1,2,3 N\n").warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,a\n", "no rows"),
        ("0.0,1\n0.1,2\n", "no header"),
        ("time,a,a\n0.0,1,2\n", "two columns are called 'a'"),
        ("time,mode\n0.0,on\n0.1,off\n", "no column holds numbers"),
        ('t_ms,a\n0,"1,250"\n10,"1,500"\n', "decimal or a thousands comma"),
        ("time,a,b\n0,0,1,5,2\n0,1,1,6,2\n", "more cells"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("time," + ",".join(f"c{i}" for i in range(5000)) + "\n" + "0," * 5000 + "0\n", "limit of 4,096"),
        ("x" * 2_000_000, "a line is past the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_table_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(NeophobeError, match=message):
        read_text(tmp_path, text)


def test_result_is_independent_of_chunk_size(tmp_path, monkeypatch):
    text = "time,a,note\n" + "".join(f'{(i ^ 1) // 2 / 10},{i},"x\ny"\n' for i in range(300))
    expected = read_text(tmp_path, text)
    monkeypatch.setattr("neophobe.recordings.tables.text._CHUNK_CHARACTERS", 200)
    chunked = read_text(tmp_path, text)
    assert len(chunked.batches) > 10
    assert (chunked.times, chunked.values) == (expected.times, expected.values)
    assert expected.values["a"] == list(range(300))


@pytest.mark.parametrize(
    "form",
    [
        '"[{}, {}, {}]"',
        "[{}, {}, {}]",
        "[{} {} {}]",
        '"[ {}  {}\n  {}]"',
        '"({}, {}, {})"',
        "\"array('d', [{}, {}, {}])\"",
        '"array([{}, {}, {}], dtype=float32)"',
        '"[np.float64({}), np.float64({}), np.float64({})]"',
        '"[[{}, {}], [{}]]"',
        '"{{{},{},{}}}"',
        "{};{};{}",
        "{} {} {}",
    ],
)
def test_list_cells_become_indexed_channels(tmp_path, form):
    rows = [f"{row / 2},{form.format(row + 0.5, -2.0, 'nan' if row else 1e-05)},7" for row in range(3)]
    table = read_text(tmp_path, "\n".join(["time,q,load", *rows]))
    assert table.values == {"q/0": [0.5, 1.5, 2.5], "q/1": [-2] * 3, "q/2": [1e-5], "load": [7] * 3}
    assert not table.warnings


def test_variable_length_lists_are_keyed_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.tables.text._CHUNK_CHARACTERS", 20)
    rows = ["""0,"['a', 'b']","[1, 2]",[]""", """0.5,"['c', 'b', 'a']","[5, 4, 3]","[6, 7, 8]\""""]
    assert read_text(tmp_path, "\n".join(["time_s,name,position,effort", *rows])).values == {
        "a/position": [1, 3], "b/position": [2, 4], "c/position": [5],
        "a/effort": [8], "b/effort": [7], "c/effort": [6],
    }  # fmt: skip


def test_abbreviated_numpy_list_is_skipped(tmp_path):
    table = read_text(tmp_path, "t,a,q\n0,1,[1. 2. ... 8. 9.]\n0.5,1,[1. 2. ... 8. 9.]\n")
    assert list(table.values) == ["a"]
    assert "'q'" in table.warnings


def test_identical_duplicate_column_is_read_once(tmp_path):
    assert read_text(tmp_path, "time,a,b,a\n0.0,1,2,1\n0.1,3,4,3\n").values == {"a": [1, 3], "b": [2, 4]}


def test_list_items_are_not_parsed_as_thousands_groups(tmp_path):
    assert read_text(tmp_path, "t;q\n0;[0,5 2]\n0,25;[1,5 -3,5]\n").values == {
        "q/0": [0.5, 1.5],
        "q/1": [2, -3.5],
    }
    table = read_text(tmp_path, "t,q\n0,998 200\n0.25,999 200\n0.5,1000 200\n")
    assert table.values == {"q/0": [998, 999, 1000], "q/1": [200] * 3}


@pytest.mark.parametrize("row", ["soon,4,5\n", "0.75,4,5,6\n"])
def test_many_skipped_rows_are_data_loss(tmp_path, row):
    table = CLEAN + "".join(f"{index},1,2\n" for index in np.arange(0.75, 9, 0.25))
    assert [read_text(tmp_path, table + row * count).recording.has_lost_data for count in (1, 10)] == [
        False,
        True,
    ]


def test_thousands_separator_with_both_decimal_marks(tmp_path):
    text = "time;rpm;amps\n0.0;1 200;0,5\n0.1;1 231;0,25\n"
    clean = read_text(tmp_path, text)
    assert clean.values == {"rpm": [1200, 1231], "amps": [0.5, 0.25]} and not clean.warnings
    assert "'1.200' in 'rpm' was read as a decimal" in read_text(tmp_path, text.replace(" ", ".")).warnings


def test_rows_of_grouped_numbers_are_not_skipped_as_titles(tmp_path):
    table = read_text(tmp_path, 'time_ms,a\n"1,000.0","1,200.5"\n"1,020.0",3.5\n"1,040.0",4.5\n')
    assert table.values == {"a": [1200.5, 3.5, 4.5]}


@pytest.mark.parametrize(("form", "cause"), [("stuck", "stops at 9.90 s"), ("other", "do not fit")])
def test_clock_stall_and_leading_invalid_rows_are_data_loss(tmp_path, form, cause):
    rows = "".join(f"{index / 10},{index % 7},1\n" for index in range(100))
    stalled_rows = "".join(f"9.9,{index},1\n" for index in range(30)) * (form == "stuck")
    other = "".join(f"{index / 10 - 2:.1f};{index};1\n" for index in range(20)) * (form == "other")
    table = read_text(tmp_path, f"time,a,b\n{other}{rows}{stalled_rows}")
    assert cause in table.warnings and table.recording.has_lost_data


@pytest.mark.parametrize("note", ["ok", '"a,\nb"'])
def test_rows_with_missing_cell_are_skipped_and_empty_cells_are_not(tmp_path, note):
    rows = [f"{index / 10},{note},1,2,{'' if index % 2 else 3}\n" for index in range(20)]
    rows += [f"{index / 10},{note},2,3\n" for index in range(20, 40)]
    table = read_text(tmp_path, "time,note,a,b,c\n" + "".join(rows))
    assert table.values == {"a": [1] * 20, "b": [2] * 20, "c": [3] * 10}
    assert "first at row 21" in table.warnings and table.recording.has_lost_data


@pytest.mark.parametrize(
    "header", ["time,load,speed", "load,time,speed", "# Time, Load, Speed", "time,load", "time,x,speed,load"]
)
def test_second_header_with_other_columns_is_refused(tmp_path, header):
    with pytest.raises(NeophobeError, match="second header row"):
        read_text(tmp_path, f"{CLEAN}{header}\n0.75,1500,2\n")
