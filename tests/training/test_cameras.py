"""Camera properties that `learn` determines apply to `check` and to a monitor."""

import numpy as np
import pytest
from PIL import Image
from recordings.factories import COMPRESSED, IMAGE, encode_image, make_image, write_mcap

import neophobe


def render_thermal(index, heat):
    """Return a warm plate on a striped wall, in hundredths of a kelvin."""
    scene = np.random.default_rng(index).normal(29_500, 8, (120, 160)) + 300 * (np.arange(160) // 20 % 2)
    scene[40:80, 50 + index % 4 * 3 :][:, :40] = 29_500 + 1500 * heat
    return scene.astype(np.uint16)


def write_frames(path, images):
    path.mkdir()
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(path / f"{index}.png")
    return path


def test_pixel_range_is_saved_and_applied_in_check_and_monitor(tmp_path):
    neophobe.learn(write_frames(tmp_path / "good", (render_thermal(i, 1) for i in range(16)))).save(
        tmp_path / "m"
    )
    model = neophobe.load(tmp_path / "m")
    assert model.schema.pixel_ranges["camera"] == pytest.approx((29_250, 31_230), abs=20)
    assert not model.check(
        write_frames(tmp_path / "fine", (render_thermal(i, 1) for i in range(20, 23)))
    ).events
    hot = [render_thermal(index, 6) for index in range(20, 24)]
    result, monitor = model.check(write_frames(tmp_path / "hot", hot)), model.monitor()
    assert [event.detector for event in result.events] == ["hazard"]
    live = [monitor.frame(pixels, index / 10).scores["hazard"] for index, pixels in enumerate(hot)]
    assert live == pytest.approx(result.scores.filter(detector="hazard")["score"].to_list(), rel=1e-4)


def test_reload_applies_new_pixel_range(tmp_path):
    ramp = np.tile(np.arange(64, dtype=np.uint16), (48, 1))
    runs = [write_frames(tmp_path / str(gain), (ramp * gain + i for i in range(12))) for gain in (10, 100)]
    dim, bright = (neophobe.learn(write_run, method="red") for write_run in runs)
    monitor = dim.monitor()
    assert monitor.frame(ramp * 20, 0).scores["hazard"] > 1
    monitor.reload(bright)
    assert monitor.frame(ramp * 20, 1).scores["hazard"] < 0.5


def test_any_transport_matches_learned_camera(tmp_path):
    def write_run(name, *topics):
        raw = {"height": 48, "width": 64, "encoding": "rgb8", "data": make_image().tobytes()}
        forms = {True: (COMPRESSED, {"data": encode_image(make_image())}), False: (IMAGE, raw)}
        rows = [
            (topic, kind, index / 10, values)
            for index in range(12)
            for topic in topics
            for kind, values in [forms[topic.endswith("compressed")]]
        ]
        return write_mcap(tmp_path / name, rows)

    runs = [
        write_run("a.mcap", "/front", "/front/compressed", "/rear"),
        write_run("b.mcap", "/front/compressed", "/rear"),
    ]
    model = neophobe.learn(runs, method="red")
    assert list(model.schema.frame_streams) == ["/front/compressed", "/rear"]
    scores = model.check(write_run("c.mcap", "/front", "/rear/compressed")).scores.filter(detector="hazard")
    assert sorted(scores["stream"]) == ["/front/compressed"] * 12 + ["/rear"] * 12
