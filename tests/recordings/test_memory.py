from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import neophobe
from neophobe import NeophobeError, ReadOptions
from neophobe.recordings import resolve_recording, resolve_recordings

RATE, MARKUP_NAME = ReadOptions(rate=50), "<script>load</script>"


def simulate_arm(seed, offset=0.0):
    random, time = np.random.default_rng(seed), np.arange(600) / 50
    angle = np.sin(2 * time + seed)
    load = 3 * angle + random.normal(0, 0.05, 600) + offset * ((time >= 5) & (time < 7))
    return {"time": time, "angle": angle + random.normal(0, 0.01, 600), MARKUP_NAME: load}


def to_array(columns):
    return np.stack([columns["angle"], columns[MARKUP_NAME]], 1)


def read_samples(data, options=None):
    (samples,) = [
        item for batch in resolve_recording(data, options).batches(["table"]) for item in batch.samples
    ]
    return samples.times.tolist(), dict(
        zip(samples.channels, np.nan_to_num(samples.values.T, nan=-1).tolist(), strict=True)
    )


@pytest.fixture(scope="module")
def model():
    return neophobe.learn([pl.DataFrame(simulate_arm(seed)) for seed in range(4)])


def test_frame_dict_and_array_give_the_scores_of_a_file(model, tmp_path):
    columns = simulate_arm(9, offset=3)
    pl.DataFrame(columns).write_parquet(tmp_path / "today.parquet")
    expected = model.check(tmp_path / "today.parquet")
    assert 5 <= expected.events[0].start < 5.5
    for data in (pl.DataFrame(columns), pl.LazyFrame(columns), columns, to_array(columns)):
        assert model.check(data, reading=RATE).scores.equals(expected.scores)


def test_arrays_are_accepted_by_learn_and_teach():
    model = neophobe.learn([to_array(simulate_arm(seed)) for seed in range(4)], reading=RATE)
    assert model.channels == ("column_0", "column_1")
    taught = model.teach(to_array(simulate_arm(9, offset=3)), hazard="push", start=5, end=7, reading=RATE)
    assert (
        "push" in taught.check(to_array(simulate_arm(8, offset=3)), reading=RATE).events[0].explanation.text
    )


def test_pandas_frame_is_converted_without_pyarrow():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "count": pandas.array([1, None], "Int64"),
            "on": [True, False],
            "mode": pandas.Categorical(["a", None]),
            "note": ["x", np.nan],
            "q": [np.array([1.5, 2]), np.array([3, 4])],
        },
        pandas.date_range("2024-03-01", periods=2, freq="250ms", tz="Europe/Berlin"),
    )
    assert read_samples(frame) == (
        [0, 0.25],
        {"count": [1, -1], "on": [1, 0], "q/0": [1.5, 3], "q/1": [2, 4]},
    )
    assert resolve_recording(frame, None).origin == 1709247600
    assert read_samples(pandas.DataFrame({"t": [0, 0.5], "a": [1, 2]}).set_index("t")) == (
        [0, 0.5],
        {"a": [1, 2]},
    )
    assert read_samples(pandas.DataFrame([[1], [2]]), RATE) == ([0, 0.02], {"column_0": [1, 2]})


@pytest.mark.parametrize("kind", [np.array, list])
def test_image_arrays_are_timed_by_fps(kind):
    frames = kind([np.full((4, 6, 3), level, np.uint8) for level in (10, 20)])
    (batch,) = resolve_recording(frames, ReadOptions(fps=4)).batches(["camera"])
    assert [(frame.time, frame.rgb.mean()) for frame in batch.frames] == [(0, 10), (0.25, 20)]


def test_split_by_applies_to_data_frame():
    table = pl.DataFrame({"run": [1, 1, 2, 2], "time": [0.0, 0.5] * 2, "a": range(4)})
    first, second = resolve_recordings(table, ReadOptions(split_by="run"))
    assert (first.name, read_samples(second)) == ("table_1", ([0, 0.5], {"a": [2, 3]}))


def test_monitor_accepts_array_in_channel_order(model):
    row = to_array(simulate_arm(9, offset=3))[300]
    by_name = model.monitor().signals(dict(zip(model.channels, row, strict=True)), 0.0)
    assert model.monitor().signals(row, 0.0).scores == by_name.scores
    for invalid in (row[:1], "12", None, [row, row]):
        with pytest.raises(NeophobeError, match=r"model\.channels"):
            model.monitor().signals(invalid, 0.0)


def test_string_is_one_glob_and_skipped_files_emit_warning(tmp_path):
    for seed in range(3):
        pl.DataFrame(simulate_arm(seed)).write_csv(tmp_path / f"run{seed}.csv")
    (tmp_path / "run3.BIN").write_text("x")
    model = neophobe.learn(tmp_path, ignore="<*")
    assert model.channels == ("angle",)
    assert any("run3.BIN" in warning for warning in model.origin.warnings)
    assert len(resolve_recordings(f"{tmp_path}/run*.csv")) == 3
    for seed in (1, 2):
        (tmp_path / f"run{seed}.csv").unlink()
    with pytest.raises(
        NeophobeError, match="directory of recordings"
    ):  # its verdict would leave out the .BIN
        model.check(tmp_path)


def test_label_column_of_long_table_is_not_learned():
    runs = [
        pl.DataFrame(simulate_arm(seed)).unpivot(index="time").with_columns(anomaly=0) for seed in range(3)
    ]
    assert neophobe.learn(runs).channels == ("angle", MARKUP_NAME)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: neophobe.learn(5),
        lambda model: neophobe.learn([None]),
        lambda model: neophobe.learn([simulate_arm(0)], ignore=[5]),
        lambda model: neophobe.learn([simulate_arm(0)], places=["hall"]),
        lambda model: neophobe.learn([simulate_arm(0)], reading={"rate": 5}),
        lambda model: neophobe.load(None),
        lambda model: model.check(to_array(simulate_arm(0))),
        lambda model: model.check(np.zeros((5, 8, 8, 3))),
        lambda model: model.check(np.zeros((0, 2)), reading=RATE),
        lambda model: model.check({"time": [0, 1], "a": [1]}),
        lambda model: model.check([simulate_arm(0), simulate_arm(1)]),
        lambda model: model.check(simulate_arm(0), start="3"),
        lambda model: model.teach(simulate_arm(0), hazard=True),
        lambda model: model.save(3),
        lambda model: ReadOptions(rate="50"),
    ],
)
def test_invalid_types_raise_neophobe_error(model, call):
    with pytest.raises(NeophobeError):
        call(model)


def test_notebook_html_has_chart_and_escapes_names(model):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(model.check(simulate_arm(9, offset=3))._repr_html_())
    assert {"svg", "path", "td"} <= set(tags) and "script" not in tags
    assert "1 event" in texts[0] and any(MARKUP_NAME in text for text in texts)
