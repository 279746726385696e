import pytest
from detectors.vision.synthetic_frames import render_view, write_frames

import neophobe
from neophobe.detectors.vision.encoder import EncoderSession


def write_route(directory, walls):
    return write_frames(directory, [render_view(index, wall) for index, wall in enumerate(walls)])


def score_view(model, index, wall="rock"):
    return model.monitor().frame(render_view(index, wall), 0.0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("places")
    recording = write_route(root / "tour", ["rock"] * 14 + ["brick"] * 14)
    (root / "places.csv").write_text("recording,start,end,label\ntour,0,1.4,cave\ntour,1.4,2.8,=vault\n")
    neophobe.learn(recording, place_labels=root / "places.csv", settings={"window": 0.7}).save(root / "model")
    return neophobe.load(root / "model")


def test_known_places_are_named_and_a_new_place_is_unknown(model):
    verdicts = [score_view(model, 50.5, wall) for wall in ("rock", "brick", "tiles")]
    assert [verdict.details["place"] for verdict in verdicts[:2]] == ["cave", "=vault"]
    assert [verdict.scores["place"] >= 1 for verdict in verdicts] == [False, False, True]


def test_places_are_recognized_at_a_smaller_input_size(tmp_path):
    places = {wall: [write_route(tmp_path / wall, [wall] * 14)] for wall in ("rock", "brick")}
    model = neophobe.learn(places=places, settings={"size": 168})
    verdicts = [score_view(model, 5.5, wall) for wall in ("rock", "brick", "tiles")]
    assert [verdict.details["place"] for verdict in verdicts[:2]] == ["rock", "brick"]
    assert [verdict.scores["place"] >= 1 for verdict in verdicts] == [False, False, True]


def test_median_suppresses_a_brief_unknown_view_and_hazards_are_grouped_under_place_events(model, tmp_path):
    walls = ["rock"] * 7 + ["tiles"] * 3 + ["rock"] * 8 + ["tiles"] * 8
    result = model.check(write_route(tmp_path / "today", walls))
    brief_hazard, long_hazard, place_event = result.events
    assert [event.detector for event in result.events] == ["hazard", "hazard", "place"]
    assert (result.find_place_event(brief_hazard), result.find_place_event(long_hazard)) == (None, 2)
    assert len(place_event.explanation.facts["matches"]) == 2


def test_both_detectors_use_one_encoder_pass(model, monkeypatch):
    calls, encode = [], EncoderSession.encode_image
    monkeypatch.setattr(
        EncoderSession, "encode_image", lambda *arguments: calls.append(1) or encode(*arguments)
    )
    assert set(score_view(model, 1).scores) == {"hazard", "place"}
    assert len(calls) == 1


def test_place_lesson_adds_a_place_and_keeps_the_others(model, tmp_path):
    taught = model.teach(write_route(tmp_path / "baths", ["tiles"] * 10), place="baths")
    verdict = score_view(taught, 20.5, "tiles")
    assert (verdict.details["place"], verdict.alarm) == ("baths", False)
    assert score_view(taught, 50.5).details["place"] == "cave"


def test_single_place_is_enough_for_a_threshold(tmp_path):
    recordings = [write_route(tmp_path / name, ["brick"] * 6) for name in ("there", "back")]
    model = neophobe.learn(places={"vault": recordings})
    for index in range(30, 36):  # farther along a tunnel that looks the same throughout
        assert [score_view(model, index, wall).alarms["place"] for wall in ("brick", "tiles")] == [
            False,
            True,
        ]


@pytest.mark.extended
def test_taught_place_scores_like_a_learned_place_and_can_be_undone(tmp_path):
    # Both places have the same wall, so that the second raises the impostor level.
    first, second = (
        write_frames(tmp_path / str(offset), [render_view(offset + step) for step in range(10)])
        for offset in (0, 0.5)
    )
    single, both = neophobe.learn(places={"a": first}), neophobe.learn(places={"a": first, "b": second})
    taught = single.teach(second, place="b")

    def score(model):
        return score_view(model, 3.2).scores["place"]

    assert score(taught) == score(both) != score(single) == score(taught.undo())
    level_before, level_after = taught.detectors[-1].detector.impostor_levels
    assert level_before < level_after
