import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joints import run_command

from neophobe import NeophobeError
from neophobe.live.context import EventBus
from neophobe.live.responses import ExternalLimitStore, ResponsePolicy, Slowdown, SpeedLimit

DETECTORS = ["hazard", "place", "health"]


def list_triggers(arguments, alarms, paused=False):
    policy = ResponsePolicy.parse(arguments, None, DETECTORS)
    return [policy.list_triggers(response, alarms, paused) for response in ("stop", "slow")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["stop"], [DETECTORS, []]),
        (["place=slow, stop"], [["hazard", "health"], ["place"]]),
        (["hazard=stop", "place=slow"], [["hazard"], ["place"]]),
        (["slow", "health=report"], [[], ["hazard", "place"]]),
    ],
)
def test_detector_response_overrides_the_default(arguments, expected):
    assert [
        sorted(names, key=DETECTORS.index)
        for names in list_triggers(arguments, dict.fromkeys(DETECTORS, True))
    ] == expected
    assert list_triggers(arguments, dict.fromkeys(DETECTORS, False)) == [[], []]


def test_named_detector_missing_from_the_model_triggers_its_response():
    assert list_triggers(["place=slow"], {"health": False}) == [[], ["place"]]
    assert list_triggers(["place=slow"], {"health": False}, paused=True) == [[], []]


@pytest.mark.parametrize(
    ("text", "limit"), [("30%", SpeedLimit(30, True)), (" .25 m/s", SpeedLimit(0.25, False))]
)
def test_speed_limit_is_parsed_with_its_unit(text, limit):
    assert SpeedLimit.parse(text) == limit


@pytest.mark.parametrize("text", ["0%", "0.0m/s", "100%", "0.3", "-1m/s", "nan%", "0,2m/s", ""])
def test_invalid_speed_limit_is_rejected(text):
    with pytest.raises(NeophobeError, match="--slow-to"):
        SpeedLimit.parse(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--respond", "halt"], "report, slow or stop"),
        (["--respond", ""], "report, slow or stop"),
        (["--respond", "place=stop"], "The model has: hazard, health"),
        (["--respond", "hazard=stop,hazard=slow"], "two responses"),
        (["--slow-to", "30%"], "needs --respond"),
        (["--respond", "slow", "--slow-to", "0.5m/s"], "needs --max-speed"),
        (["--respond", "slow", "--slow-to", "0.5m/s", "--max-speed", "0.26"], "below --max-speed 0.26"),
        (["--respond", "slow", "--max-speed", "nan"], "above 0, not nan"),
        (["--respond", "stop"], "needs the source ros2:"),
        (["--ca-file", __file__], "needs an rtsps:// source"),
        (["--metrics", "http"], "takes PORT or HOST:PORT"),
        (["--metrics", "70000"], "takes PORT or HOST:PORT"),
        (["--camera-format", "mjpeg"], "needs a Video4Linux device"),
    ],
)
def test_invalid_or_ineffective_options_are_rejected(camera_model, good_bag, arguments, message):
    with pytest.raises(NeophobeError, match=message):
        run_command("watch", camera_model, good_bag, *arguments)


def apply_limit(limit, max_speed):
    """Return the speed that `setSpeedLimit` of Nav2's MPPI and Regulated Pure Pursuit controllers allows."""
    if not limit.speed:
        return max_speed
    return max_speed * limit.speed / 100 if limit.percentage else limit.speed


SPEEDS = st.floats(0.01, 5)
EXTERNAL_LIMITS = st.one_of(
    st.just(SpeedLimit()),
    st.builds(SpeedLimit, SPEEDS),
    st.builds(SpeedLimit, st.floats(1, 100), st.just(True)),
)


@settings(derandomize=True, deadline=None)
@given(st.floats(1, 99), st.none() | SPEEDS, SPEEDS, EXTERNAL_LIMITS)
def test_slowdown_never_raises_the_speed(percent, declared_max_speed, actual_max_speed, external):
    limit = Slowdown(percent, declared_max_speed).compute_limit(external)
    assert 0 < apply_limit(limit, actual_max_speed) <= apply_limit(external, actual_max_speed)


@pytest.mark.parametrize(
    ("slow_to", "max_speed", "external", "expected_speed"),
    [
        ("0.2m/s", 0.5, SpeedLimit(), 0.2),
        ("0.2m/s", 0.5, SpeedLimit(10, True), 0.05),
        ("0.2m/s", 0.5, SpeedLimit(0.4), 0.2),
        ("30%", 0.5, SpeedLimit(0.1), 0.1),
        ("30%", 0.5, SpeedLimit(0.4), 0.15),
        ("30%", None, SpeedLimit(0.4), 0.12),
    ],
)
def test_slowdown_satisfies_both_limits_in_any_unit(slow_to, max_speed, external, expected_speed):
    limit = Slowdown.parse(slow_to, max_speed).compute_limit(external)
    assert apply_limit(limit, 0.5) == pytest.approx(expected_speed)


def test_external_limit_is_persisted_per_topic_and_domain(tmp_path, monkeypatch):
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    ExternalLimitStore("/speed_limit", EventBus()).update(SpeedLimit(10, True))
    assert ExternalLimitStore("/speed_limit", EventBus()).limit == SpeedLimit(10, True)
    assert ExternalLimitStore("/cart/speed_limit", EventBus()).limit == SpeedLimit()
    monkeypatch.setenv("ROS_DOMAIN_ID", "99")
    assert ExternalLimitStore("/speed_limit", EventBus()).limit == SpeedLimit()


def test_external_limit_applies_even_if_it_cannot_be_persisted(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROS_HOME", str(tmp_path / "file"))
    store = ExternalLimitStore("/speed_limit", bus := EventBus())
    store.update(SpeedLimit(0.1))
    assert store.limit == SpeedLimit(0.1)
    assert "Cannot read" in bus.queue.get_nowait().text and "Cannot write" in bus.queue.get_nowait().text
