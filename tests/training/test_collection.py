from synthetic import render_scene, write_images

from neophobe.training.collection import collect_recordings


def test_place_labels_apply_to_every_recording_with_that_name(tmp_path):
    paths = [
        write_images(tmp_path / day / "run", [render_scene(0, step, 16) for step in range(12)])
        for day in "ab"
    ]
    (tmp_path / "places.csv").write_text("recording,start,end,label\nrun,0,1,hall\n")
    assert list(collect_recordings(paths, {}, tmp_path / "places.csv").values()) == [[(0, 1, "hall")]] * 2
