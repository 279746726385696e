import io

import numpy as np
import pytest
from joints import run_command
from PIL import Image
from recordings.factories import LoadedRecording, encode_image, make_arm_messages, make_image, write_rosbag2

from neophobe.errors import NeophobeError
from neophobe.recordings import find_recordings, open_recording

LOG = "time,load\n" + "".join(f"{index / 10},{index % 7}\n" for index in range(30))


def search_files(root, files):
    """Write `files`. Return the recordings, and for each skipped path whether it may hold data."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    skipped = {}
    recordings = find_recordings([root], passed_over=lambda path, _, data: skipped.update({path: data}))
    return [path.relative_to(root).as_posix() for path in recordings], {
        path.relative_to(root).as_posix(): data for path, data in skipped.items()
    }


def make_image_files(pattern, count, content=None):
    return {pattern.format(index): content or encode_image(make_image()) for index in range(count)}


@pytest.mark.parametrize("log", ["run.csv", "day1/run.csv", "run.mp4"])
@pytest.mark.parametrize(("pattern", "count"), [("{}.png", 5), ("IMG_00{}.jpg", 30), ("plots/run{}.png", 12)])
def test_photos_are_skipped_and_logs_are_found(tmp_path, log, pattern, count):
    photos = make_image_files(pattern, count)
    assert search_files(tmp_path, {log: LOG, **photos}) == ([log], dict.fromkeys(photos, False))


def test_frames_and_table_in_one_directory_are_both_read(tmp_path):
    assert search_files(tmp_path, {"steering.csv": LOG, **make_image_files("{}.png", 12)}) == (
        [".", "steering.csv"],
        {},
    )
    assert len(LoadedRecording(tmp_path).frames) == 12


def test_skipped_files_report_whether_they_may_hold_data(tmp_path):
    data = {"a.BIN": LOG, "b.mat": b"MATLAB", "c.xlsx": b"PK", "d.odd": b"\0\1", "e.dat": LOG}
    data |= {"f.jsonl": '{"t": 1, "load": 2}\n' * 20, "g.txt": LOG.replace("time", "x")}
    notes = {"notes.txt": "Run 3 went well.\n" * 20, "r.pdf": b"\0", "labels.csv": "", "a.ts": "let a = 1"}
    notes |= {
        "node.log": "[INFO] [1700000000.5] [arm]: moved to 3\n" * 20,
        "my_labels.csv": "recording,start,end,label",
    }
    ignored = [".hidden", "Thumbs.db", "robot.neophobe", "out/summary.csv", "out/trend.csv", "out/index.html"]
    ignored += ["out/run/scores.csv", "out/run/events.json", "out/run/report.html", "x.db3-wal"]
    recordings, skipped = search_files(
        tmp_path, {"table.txt": LOG, "x.db3": "x", **data, **notes, **dict.fromkeys(ignored, "x")}
    )
    assert recordings == ["table.txt", "x.db3"]
    assert skipped == dict.fromkeys(data, True) | dict.fromkeys(notes, False)


def test_other_files_in_bag_directory_are_found(tmp_path):
    write_rosbag2(tmp_path / "bag", make_arm_messages(3))
    assert search_files(tmp_path, {"bag/scale.csv": LOG, "bag/x.BIN": "x"}) == (
        ["bag", "bag/scale.csv"],
        {"bag/x.BIN": True},
    )


def test_depth_images_and_frame_indices_are_skipped(tmp_path):
    Image.fromarray(np.full((8, 8), 900, np.uint16)).save(depth := io.BytesIO(), "PNG")
    files = make_image_files("rgb/{}.png", 3) | make_image_files("aligned_depth/{}.png", 3, depth.getvalue())
    files |= make_image_files("cam0/data/{}.png", 3) | make_image_files("depth_5m/{}.png", 3)
    files["cam0/data.csv"] = "#timestamp [ns],filename\n" + "".join(f"{i},{i}.png\n" for i in range(3))
    files["rgb.txt"] = "# timestamp filename\n" + "".join(f"{i}.5 rgb/{i}.png\n" for i in range(30))
    files["drive.csv"] = "time,image,steer\n" + "".join(f"{i / 10},{i}.png,{i % 3}\n" for i in range(9))
    recordings, skipped = search_files(tmp_path, files)
    assert recordings == ["cam0/data", "depth_5m", "drive.csv", "rgb"]
    assert skipped == dict.fromkeys(["aligned_depth", "cam0/data.csv", "rgb.txt"], False)


def test_directory_without_recordings_error_lists_its_files(tmp_path):
    with pytest.raises(NeophobeError, match=r"holds no recording.*flight\.BIN"):
        search_files(tmp_path, {"flight.BIN": "x"})


def test_log_directory_with_photos_is_not_opened_as_camera(tmp_path):
    search_files(tmp_path, {"run.csv": LOG, **make_image_files("{}.png", 5)})
    with pytest.raises(NeophobeError, match="directory of recordings"):
        open_recording(tmp_path)


def test_constant_log_is_not_classified_as_frame_index(tmp_path):
    parked = "time,load\n" + "".join(f"{index / 10},0\n" for index in range(30))
    files = {"frames.csv": parked, "marks.csv": "file,free\n0.png,1\n1.png,0\n2.png,0\n3.png,1\n"}
    assert search_files(tmp_path, files | make_image_files("{}.png", 12)) == (
        [".", "frames.csv"],
        {"marks.csv": False},
    )


def test_inspect_lists_skipped_files(tmp_path):
    search_files(tmp_path, {"run.csv": LOG, "flight.BIN": "x"})
    assert "flight.BIN" in "".join(run_command("inspect", tmp_path).output.split())
