import pytest
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError

UNIX = 1_700_000_000
ROS1 = "%time,field.header.seq,field.header.stamp,field.header.frame_id,field.name0,field.name1,"
ROS1 += "field.position0,field.position1,field.effort0,field.effort1"


def read_lines(directory, lines, **options):
    (directory / "echo.csv").write_text("\n".join(lines) + "\n")
    return LoadedRecording(directory / "echo.csv", **options)


def select_joint_channels(table):
    return {name: values for name, values in table.values.items() if "/" in name}


def test_rostopic_joints_are_keyed_by_name_for_any_order_and_publisher(tmp_path):
    rows = [
        "hip,knee,1,2,10,20",
        "knee,hip,4,3,40,30",
        "claw,7,0.5,70",
        "a,b,c,1,2,3,4,5,6",
        "hip,knee,5,6,nan,60",
    ]
    table = read_lines(
        tmp_path, [ROS1, *(f"{UNIX * 10**9 + i * 10**7},{i},0,,{row}" for i, row in enumerate(rows))]
    )
    assert select_joint_channels(table) == {
        **{
            "hip/position": [1, 3, 5],
            "knee/position": [2, 4, 6],
            "hip/effort": [10, 30],
            "knee/effort": [20, 40, 60],
        },
        **{"claw/position": [7], "claw/velocity": [0.5], "claw/effort": [70]},
        **{f"{name}/position": [index + 1] for index, name in enumerate("abc")},
        **{f"{name}/effort": [index + 4] for index, name in enumerate("abc")},
    }
    assert (table.times["claw/effort"], table.warnings) == ([0.02], "")


def test_joint_row_with_missing_values_is_skipped(tmp_path):
    table = read_lines(
        tmp_path, [ROS1, f"{UNIX}000000000,0,0,,hip,knee,1,2,3,4", f"{UNIX}100000000,1,0,,hip,knee,1,2,3"]
    )
    assert table.values["hip/position"] == [1]
    assert "skipped" in table.warnings


def test_ros2_echo_has_numbered_columns_and_uses_its_stamp(tmp_path):
    rows = [f"{UNIX + i // 2},{i % 2 * 500_000_000},imu,{i},0.5" for i in range(3)]
    table = read_lines(tmp_path, [*rows[:2], "A message was lost!!!", rows[2]])
    assert table.values == {"column_3": [0, 1, 2], "column_4": [0.5] * 3}
    assert (table.times["column_3"], table.recording.origin) == ([0, 0.5, 1], UNIX)


def test_ros2_joints_are_keyed_by_name_when_a_list_is_empty(tmp_path):
    table = read_lines(
        tmp_path, ["5,0,,hip,knee,1,2,,10,20", "5,250000000,,knee,hip,4,3,,40,30", "6,0,,claw,7,,"]
    )
    assert table.values == {
        "hip/position": [1, 3], "knee/position": [2, 4], "hip/effort": [10, 30], "knee/effort": [20, 40],
        "claw/position": [7],
    }  # fmt: skip


def test_unstamped_ros2_echo_requires_rate(tmp_path):
    with pytest.raises(NeophobeError, match=r"no header.*--rate"):
        read_lines(tmp_path, ["1,2,0.5", "1,3,0.5"])
    assert read_lines(tmp_path, ["1,2,0.5", "1,3,0.5"], rate=2).times["column_1"] == [0, 0.5]


def test_child_frame_id_is_not_parsed_as_joint_name(tmp_path):
    assert list(read_lines(tmp_path, [f"{UNIX + i},0,odom,base,1,2" for i in range(3)]).values) == [
        "column_4",
        "column_5",
    ]


@pytest.mark.parametrize("separator", [", ", ";"])
def test_rostopic_table_is_read_after_spreadsheet_export(tmp_path, separator):
    rows = [
        ROS1.upper(),
        f"{UNIX}000000000,0,0,base,hip,knee,,-2.5,3,4",
        f"{UNIX}100000000,1,0,base,knee,hip,1.5,2,3,4",
    ]
    lines = [row.replace(",", separator) for row in rows]
    table = read_lines(
        tmp_path, [lines[0], *(line.replace(".", ",") if separator == ";" else line for line in lines[1:])]
    )
    assert (table.values["knee/position"], table.values["hip/position"], table.warnings) == (
        [-2.5, 1.5],
        [2],
        "",
    )
