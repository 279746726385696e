import base64
import json
import random

import numpy as np
import pytest
from recordings.factories import encode_image, make_image

from neophobe.errors import CorruptFrameError
from neophobe.recordings.ros import MessageDecoder


def decode_channels(message):
    (samples,) = MessageDecoder("/t", "", wire="json").samples([(0.0, json.dumps(message).encode())])
    pairs = zip(samples.channels, samples.values[0].tolist(), strict=True)
    return {name.removeprefix("/t/"): value for name, value in pairs if not np.isnan(value)}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"a": {"b": 1, "on": True}, "text": "x", "none": None, "huge": 10**400}, {"a/b": 1, "a/on": 1}),
        ({"header": {"seq": 4}, "timestamp": {"sec": 1, "nsec": 2}, "x": 3}, {"x": 3}),
        ({"grid": [[1, None], [3]]}, {"grid/0/0": 1, "grid/1/0": 3}),
        ({"effort": [1, 2], "name": ["b", "a"], "velocity": []}, {"b/effort": 1, "a/effort": 2}),
        ({"name": ["a", "a"], "effort": [1, 2]}, {"effort/0": 1, "effort/1": 2}),
        ({"motors": [{"name": "left", "heat": 40}]}, {"motors/left/heat": 40}),
        ([5, 6], {"data/0": 5, "data/1": 6}),
        (2.5, {"data": 2.5}),
    ],
)
def test_json_channels_are_named_as_for_ros(message, expected):
    assert decode_channels(message) == expected


def test_key_order_is_irrelevant():
    generator, messages = random.Random(0), []
    for index in range(50):
        items = generator.sample([(name, 100 * index + column) for column, name in enumerate("abcd")], 4)
        messages.append((float(index), json.dumps(dict(items)).encode()))
    (samples,) = MessageDecoder("/t", "", wire="json").samples(messages)
    for column, name in enumerate("abcd"):
        assert (samples.values[:, samples.channels.index(f"/t/{name}")] == 100 * samples.times + column).all()


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b'{"a": ', "not JSON"),
        (b"\xff", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[" * 40 + b"1" + b"]" * 40, "limit of 32"),
        (json.dumps([[0] * 100] * 100).encode(), "limit of 4,096 channels"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_message_is_skipped_with_a_warning(message, reason):
    warnings = []
    decoder = MessageDecoder("/t", "", wire="json", warn=warnings.append)
    (samples,) = decoder.samples([(0.0, message), (1.0, b'{"a": 1}')])
    assert samples.times.tolist() == [1]
    assert len(warnings) == 1 and reason in warnings[0]


def decode_frame(name, **fields):
    (frame,) = MessageDecoder("/t", name, wire="json").frames([(0.0, json.dumps(fields).encode())])
    return frame


def test_image_data_can_be_base64_or_a_list():
    rgb = make_image()
    raw_fields = {"width": 64, "height": 48, "encoding": "rgb8", "step": 192}
    frames = [
        decode_frame(
            "foxglove.CompressedImage", format="png", data=base64.b64encode(encode_image(rgb)).decode()
        ),
        decode_frame("foxglove.RawImage", **raw_fields, data=base64.b64encode(rgb.tobytes()).decode()),
        decode_frame("sensor_msgs/Image", **raw_fields, data=rgb.ravel().tolist()),
    ]
    assert all((frame.rgb == rgb).all() for frame in frames)


@pytest.mark.parametrize(
    "invalid_fields", [{"width": "wide"}, {"height": -1}, {"data": 5}, {"data": "a"}, {"step": 1e999}]
)
def test_invalid_image_fields_give_a_corrupt_frame(invalid_fields):
    fields = {"width": 1, "height": 1, "encoding": "mono8", "step": 1, "data": [7]}
    with pytest.raises(CorruptFrameError):
        decode_frame("foxglove.RawImage", **(fields | invalid_fields)).decode()
