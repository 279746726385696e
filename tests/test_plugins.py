"""The example plug-in, installed as a user would install it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import simulate_motion, write_table

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[1]
PLUGINS = {
    "current": ROOT / "examples/pyod_detector",
    "released": ROOT / "tests/fixtures/format2/pyod_detector",
}


@pytest.fixture(scope="module", params=PLUGINS)
def plugin_python(request, tmp_path_factory):
    """The interpreter of a new environment with the plug-in. PyOD's numba lags behind the latest NumPy."""
    environment, uv = tmp_path_factory.mktemp("environment"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
    packages = ["--editable", ROOT, PLUGINS[request.param], "numba>=0.60"]
    subprocess.run([*uv, "pip", "install", "--python", environment, *packages], check=True)
    return environment / "bin/python"


def test_plugin_runs_through_learn_check_and_watch(plugin_python, tmp_path):
    for seed in range(5):
        write_table(tmp_path / f"good/run{seed}.csv", *simulate_motion(seed))
    times, values = simulate_motion(9, seconds=6)
    values[150:200, 2] += 15
    write_table(tmp_path / "today.csv", times, values)

    def run_command(line, python=plugin_python):
        arguments = [python, "-m", "neophobe", *line.split()]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=300, cwd=tmp_path)

    learned = run_command("learn good --method pyod-knn --set neighbours=3 -o model")
    assert learned.returncode == 0 and "pyod-knn" in learned.stdout, learned.stderr
    assert run_command("check model today.csv -o out").returncode == 1
    (event,) = json.loads((tmp_path / "out/today/events.json").read_text())["events"]
    assert (round(event["start"]), event["explanation"]) == (3, "effort is unusual")
    *_, end = run_command("watch model today.csv --speed 100 --no-drops").stdout.splitlines()
    assert json.loads(end)["start"] == pytest.approx(event["start"], abs=0.05)
    without_plugin = run_command("check model today.csv -o out", python=sys.executable)
    assert without_plugin.returncode == 2
    assert "'pyod-knn', which needs another package" in without_plugin.stderr


def test_plugin_passes_the_conformance_check(plugin_python):
    subprocess.run([plugin_python, "-c", "import neophobe; neophobe.check_detector('pyod-knn')"], check=True)
