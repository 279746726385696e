import random

from neophobe.recordings.opening import compute_content_id


def test_content_id_is_stable_across_releases(tmp_path):
    (tmp_path / "run.csv").write_bytes(b"time,a\n0,1\n")
    assert compute_content_id(tmp_path / "run.csv") == "b2e26004e3d37bbd478037905936db1d"
    assert compute_content_id(tmp_path / "absent.csv") is None


def test_content_id_depends_on_content_and_not_on_name(tmp_path):
    (directory := tmp_path / "frames").mkdir()
    generator = random.Random(0)
    for number in range(300):  # more bytes than are hashed
        (directory / f"{number:03}.jpg").write_bytes(generator.randbytes(20_000))
    before = compute_content_id(directory)
    directory = directory.rename(tmp_path / "moved")
    (directory / ".DS_Store").write_bytes(b"stray")
    assert compute_content_id(directory) == before
    (directory / "222.jpg").write_bytes(generator.randbytes(20_000))
    assert compute_content_id(directory) != before


def test_partitions_have_different_content_ids(tmp_path):
    (table := tmp_path / "runs.csv").write_text("time,trial,a\n0,1,5\n0,2,5\n")
    assert compute_content_id(table / "trial=1") != compute_content_id(table / "trial=2")
