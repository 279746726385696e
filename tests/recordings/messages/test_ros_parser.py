"""Compares the vectorized decoder with rosbags, on random types and messages."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings.factories import JOINT_STATE, build_message, serialize_message
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from neophobe.recordings.ros import MessageDecoder

VALUES = {
    "bool": st.booleans(),
    "float32": st.floats(width=32),
    "float64": st.floats(),
    "string": st.text("abé", max_size=9),
    **{
        name: st.integers(np.iinfo(name).min, np.iinfo(name).max)
        for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    },
}
SHAPES = st.sampled_from(["", "", "[]", "[1]", "[3]"])


def generate_fields(*nested):
    return st.lists(st.tuples(st.sampled_from([*VALUES, *nested * 4]), SHAPES), min_size=1, max_size=5)


def generate_values(name, definitions):
    def generate_field(kind, shape):
        element = VALUES[kind] if kind in VALUES else generate_values(kind, definitions)
        size = int(shape[1:-1] or 0) if shape else None
        return element if size is None else st.lists(element, min_size=size, max_size=size or 2)

    return st.fixed_dictionaries(
        {f"f{i}": generate_field(*entry) for i, entry in enumerate(definitions[name])}
    )


def flatten_numbers(value, path):
    if hasattr(value, "__msgtype__"):
        items = [(key, item) for key, item in vars(value).items() if key.startswith("f")]
    elif isinstance(value, list | np.ndarray):
        items = enumerate(value)
    else:
        return {} if isinstance(value, str) else {path: float(value) if np.isfinite(float(value)) else None}
    return {
        name: number for key, item in items for name, number in flatten_numbers(item, f"{path}/{key}").items()
    }


def group_by_time(samples_list):
    return {
        time: {
            name: None if np.isnan(value) else value
            for name, value in zip(samples.channels, row, strict=True)
        }
        for samples in samples_list
        for time, row in zip(samples.times.tolist(), samples.values.tolist(), strict=True)
    }


@pytest.mark.parametrize("wire", ["cdr", "big-endian cdr", "ros1"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    data=st.data(),
    leaf=generate_fields(),
    branch=generate_fields("p/Leaf"),
    root=generate_fields("p/Leaf", "p/Branch"),
)
def test_batch_and_single_decoding_match_rosbags(wire, data, leaf, branch, root):
    definitions = {"p/Root": root, "p/Branch": branch, "p/Leaf": leaf}
    texts = {n: "".join(f"{k}{s} f{i}\n" for i, (k, s) in enumerate(d)) for n, d in definitions.items()}
    text = texts.pop("p/Root") + "".join(f"{'=' * 80}\nMSG: {name}\n{body}" for name, body in texts.items())
    types, name = get_typestore(Stores.EMPTY), "p/msg/Root"
    types.register(get_types_from_msg(text, name))
    examples = data.draw(st.lists(generate_values("p/Root", definitions), min_size=1, max_size=4))
    messages = [build_message(types, name, values) for values in examples * 2]
    if wire == "ros1":
        payloads = [bytes(types.serialize_ros1(message, name)) for message in messages]
        decoded = [types.deserialize_ros1(payload, name) for payload in payloads]
    else:
        payloads = [bytes(types.serialize_cdr(m, name, little_endian=wire == "cdr")) for m in messages]
        decoded = [types.deserialize_cdr(payload, name) for payload in payloads]
    expected = {
        time: numbers for time, element in enumerate(decoded) if (numbers := flatten_numbers(element, "/t"))
    }
    decoder = MessageDecoder("/t", "p/Root", text, wire=wire.split()[-1], warn=pytest.fail)
    assert group_by_time(decoder.samples(list(enumerate(payloads)))) == expected
    assert (
        group_by_time(samples for pair in enumerate(payloads) for samples in decoder.samples([pair]))
        == expected
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.permutations("abcd"), min_size=2, max_size=40))
def test_joints_are_keyed_by_name_in_any_order(orders):
    payloads = [
        serialize_message(
            JOINT_STATE, {"name": order, "effort": [ord(joint) + 100 * time for joint in order]}
        )
        for time, order in enumerate(orders)
    ]
    (samples,) = MessageDecoder("/j", JOINT_STATE).samples(list(enumerate(payloads)))
    assert samples.times.tolist() == list(range(len(orders)))
    for joint in "abcd":
        assert (
            samples.values[:, samples.channels.index(f"/j/{joint}/effort")]
            == ord(joint) + 100 * samples.times
        ).all()
