"""Recordings on an S3 server on loopback give the results of local ones, and leave no download."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from clusters import start_cluster
from joints import EFFORT, run_command, save_joint_model, start_command, write_joint
from live.robot import find_free_port
from recordings.factories import make_arm_messages, write_rosbag2
from recordings.test_lerobot import write_dataset
from synthetic import render_scene, write_images

import neophobe
from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, find_recordings, open_recording, remote
from neophobe.recordings.opening import compute_content_id

pytestmark = pytest.mark.extended
fsspec = pytest.importorskip("fsspec")
SECRET = "dummy-secret-key"


@pytest.fixture(scope="module")
def endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(autouse=True)
def downloads(endpoint, tmp_path, monkeypatch):
    """Direct every S3 client to `endpoint`. Yield a function that lists the downloaded files' names."""
    (directory := tmp_path / "temporary").mkdir()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "TMPDIR": str(directory),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield lambda: sorted(f.name for f in directory.glob(f"{remote.DOWNLOAD_PREFIX}*/*/**/*") if f.is_file())
    remote.remove_idle_downloads()


@pytest.fixture
def upload(tmp_path):
    """Return a function that copies a directory into this test's bucket, and returns its address."""
    storage, bucket = fsspec.filesystem("s3"), f"bucket-{find_free_port()}"
    storage.mkdir(bucket)

    def upload_directory(directory):
        for file in (file for file in directory.rglob("*") if file.is_file()):
            storage.pipe_file(f"{bucket}/{file.relative_to(tmp_path).as_posix()}", file.read_bytes())
        return f"s3://{bucket}/{directory.name}"

    return upload_directory


@pytest.fixture
def logs(tmp_path):
    for seed, name in enumerate(("arm1/a", "arm1/b [1]?@", "arm2/c")):
        write_joint(tmp_path / f"logs/{name}.csv", seed + 10, [(4, 5, EFFORT, 3)] * (seed == 2))
    return tmp_path / "logs"


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row.pop("recording"): row for row in csv.DictReader(file)}


def read_scores(directory):
    return {file.parent.name: file.read_bytes() for file in directory.glob("*/scores.csv")}


def test_every_layout_is_found_and_read_like_local_one(tmp_path, upload):
    root = tmp_path / "mixed"
    write_dataset(root / "lerobot", 3)
    write_rosbag2(root / "bag", make_arm_messages(50))
    write_images(root / "frames", [render_scene(0, seed) for seed in range(3)])
    with h5py.File(root / "demos.hdf5", "w") as file:
        file.update({f"data/demo_{index}/actions": np.full((30, 2), index) for index in range(2)})
    rows = "".join(f"{row / 10},{row // 20},{row % 7}\n" for row in range(40))
    (root / "trials.txt").write_text(f"time,trial,x\n{rows}")
    (root / "README.md").write_text("Notes")

    def describe(directory, options):
        paths = find_recordings([directory], options)
        return [
            (
                str(recording.path).removeprefix(str(directory)),
                recording.name,
                compute_content_id(recording.path),
                [(len(b.frames), len(b.samples), b.until) for b in recording.batches(recording.streams)],
            )
            for recording in (open_recording(path, options) for path in paths)
        ]

    address = upload(root)
    for options in (ReadOptions(rate=10), ReadOptions(rate=10, split_by="trial")):
        assert len(expected := describe(root, options)) >= 7
        assert describe(address, options) == expected


def test_check_downloads_one_recording_at_a_time_and_reuses_results(
    tmp_path, logs, upload, downloads, monkeypatch
):
    model, address = save_joint_model(tmp_path), upload(logs)
    run_command("check", model, logs, "-o", tmp_path / "local")
    snapshots, initialize = [], remote.Download.__init__
    monkeypatch.setattr(
        remote.Download, "__init__", lambda *a: initialize(*a) or snapshots.append(downloads())
    )

    assert run_command("check", model, address, "-o", tmp_path / "out").exit_code == 1
    assert snapshots == [["a.csv"], ["b [1]?@.csv"], ["c.csv"]]
    assert read_scores(tmp_path / "out") == read_scores(tmp_path / "local")
    expected = read_table(tmp_path / "local/summary.csv")
    for row in expected.values():
        row["path"] = row["path"].replace(str(logs), address)
    assert read_table(tmp_path / "out/summary.csv") == expected

    snapshots.clear()
    fsspec.filesystem("s3").pipe_file(
        f"{address}/arm2/c.csv", write_joint(tmp_path / "c.csv", 9).read_bytes()
    )
    result = run_command("check", model, address, "-o", tmp_path / "out")
    assert (result.exit_code, result.output.count("Reused"), snapshots) == (0, 2, [["c.csv"]])
    # The overview keeps the results that a later command does not name.
    assert (
        "3 recordings: 3 normal"
        in run_command("check", model, f"{address}/arm2", "-o", tmp_path / "out").output
    )


def test_learn_audit_and_lessons_use_addresses(tmp_path, upload):
    for seed in range(5):
        write_joint(tmp_path / f"runs/{seed}.csv", seed, [(4, 6, EFFORT, 5)] * (seed == 4), seconds=20)
    address = upload(tmp_path / "runs")
    assert run_command("audit", address, "-o", tmp_path / "audit").exit_code == 1
    flagged = [row["path"] for row in read_table(tmp_path / "audit/audit.csv").values() if row["why"]]
    assert flagged == [f"{address}/4.csv"]

    run_command("learn", tmp_path / "audit/audit.csv", "-o", tmp_path / "old.neophobe")
    model, local_model = neophobe.load(tmp_path / "old.neophobe"), neophobe.learn(tmp_path / "runs")
    assert set(model.origin.fingerprints) < set(local_model.origin.fingerprints)
    assert not model.check(flagged[0]).normal

    model.teach(flagged[0], normal=True, start=4, end=6.5).save(tmp_path / "old.neophobe")
    shutil.rmtree(tmp_path / "runs")
    good_runs = [f"{address}/{seed}.csv" for seed in range(4)]
    result = run_command("learn", tmp_path / "old.neophobe", *good_runs, "-o", tmp_path / "new.neophobe")
    assert "Carried over 1 lesson" in result.output


@pytest.mark.parametrize("executor", ["--jobs", "--cluster"])
def test_workers_leave_no_download_and_no_secret(tmp_path, logs, upload, downloads, executor):
    (logs / "arm2/broken.mcap").write_bytes(b"no bag")
    address = upload(logs)

    def check(value):
        arguments = save_joint_model(tmp_path), address, f"{address}/absent.csv", "-o", tmp_path / "out"
        with start_command("check", *arguments, executor, value) as process:
            return process.communicate(timeout=200)[0]

    if executor == "--jobs":
        output_text = check(2)
    else:
        with start_cluster(tmp_path, 1, "--no-nanny", "--nthreads", "2") as (scheduler, _):
            output_text = check(scheduler)
    assert "5 recordings: 2 normal, 1 with events, 2 not checked" in output_text, output_text
    assert (
        f"{address}/arm2/broken.mcap" in output_text and f"{address}/absent.csv does not exist" in output_text
    )
    assert json.loads((tmp_path / "out/c/events.json").read_bytes())["path"] == f"{address}/arm2/c.csv"
    outputs = b"".join([output_text.encode(), *map(Path.read_bytes, (tmp_path / "out").rglob("*.*[nvl]"))])
    assert SECRET.encode() not in outputs and remote.DOWNLOAD_PREFIX.encode() not in outputs
    assert downloads() == []


def test_download_of_killed_process_is_removed(logs, upload, downloads):
    address = upload(logs)
    script = f"import os, neophobe.recordings as r; r.open_recording(*r.find_recordings(['{address}/arm2']))"
    subprocess.run([sys.executable, "-c", f"{script}; os._exit(0)"], check=True)
    in_use = open_recording(*find_recordings([f"{address}/arm1/a.csv"]))
    assert downloads() == ["a.csv", "c.csv"]
    remote.remove_idle_downloads()
    assert downloads() == ["a.csv"]
    del in_use
    assert downloads() == []


@pytest.mark.parametrize(
    "address", ["s3://key:{}@bucket/a", "s3://key:a/{}@bucket", "http://127.0.0.1:1/a?sig={}"]
)
def test_address_with_credentials_is_rejected_without_echo(tmp_path, address):
    with pytest.raises(NeophobeError, match="only a path") as error:
        run_command("learn", address.format(SECRET), "-o", tmp_path / "model.neophobe")
    assert SECRET not in str(error.value)


def test_output_address_is_rejected(tmp_path, logs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NeophobeError, match="must be a local path"):
        run_command("check", save_joint_model(tmp_path), logs, "-o", "s3://bucket/results")
    assert not (tmp_path / "s3:").exists()


def test_unreachable_server_is_one_error(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with start_command(
        "check", save_joint_model(tmp_path), "s3://bucket/logs", "-o", tmp_path / "out"
    ) as check:
        (line,) = check.communicate(timeout=200)[0].splitlines()
    assert check.returncode == 2 and line.startswith(
        "Error: s3://bucket/logs cannot be read: Could not connect"
    )


@pytest.mark.parametrize("module", ["upath", None])
def test_missing_extra_or_unknown_protocol_is_named(monkeypatch, module):
    if module:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(NeophobeError, match="extra `remote`" if module else "nosuch address is invalid"):
        neophobe.learn("nosuch://bucket/logs")


def test_other_protocols_need_no_special_code(tmp_path, logs):
    model = neophobe.load(save_joint_model(tmp_path))
    assert model.check(f"file://{logs}/arm2/c.csv").scores.equals(model.check(logs / "arm2/c.csv").scores)
