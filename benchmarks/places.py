"""Accuracy of known against unknown places, with the margin chosen by leave-one-set-out validation.

python benchmarks/places.py DATA [--ablate] [--cache DIRECTORY]

DATA holds the sets that docs/accuracy.md lists. docs/places.md describes the cases and the metrics.
"""

import argparse
import pickle
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image

from neophobe.detectors.vision.atlas import Atlas, MatchingParameters, compute_cells
from neophobe.detectors.vision.encoder import Encoder
from neophobe.detectors.vision.gallery import Gallery, Snapshot, compute_descriptor
from neophobe.evaluation.metrics import compute_auroc
from neophobe.support.compute import Cores

MARGINS = np.arange(-0.05, 0.2, 0.0025)
GARDENS, OFFICE, TRACK = "places/gardens_point/", "places/pepper_office/", "camera/jetbot_laps/train/lap1.mp4"
# The frame indices that bound six sectors of the track on two laps, aligned by pixel similarity.
LAPS = {"first lap": (23, 58, 93, 128, 163, 198, 233), "second lap": (300, 341, 382, 424, 456, 540, 592)}
ALL, EVEN, ODD = slice(None), slice(0, None, 2), slice(1, None, 2)
ABLATIONS = {
    "no mean view": {"mean_view_weight": 0.0},
    "no mean cell": {"mean_cell_weight": 0.0},
    "no background": {"background_weight": 0.0},
    "no impostors": {"impostor_range": (0.0, 0.0)},
    "hard pairs": {"temperature": 0.0},
    "no vertical": {"vertical_sigma": 100.0},
    "one top view": {"top_view_count": 1},
}


@dataclass(frozen=True)
class Case:
    data_set: str
    train: tuple[str, slice]  # a source of frames, and the frames to use of each of its places
    test: tuple[str, slice]
    fisheye: bool = False


CASES = {
    "gardens by day": Case("gardens", (GARDENS + "day_right", ALL), (GARDENS + "day_left", ALL)),
    "gardens by night": Case("gardens", (GARDENS + "day_right", ALL), (GARDENS + "night_right", ALL)),
    "gardens, fisheye": Case("gardens", (GARDENS + "day_right", ALL), (GARDENS + "day_left", ALL), True),
    "office": Case("office", (OFFICE + "forward", EVEN), (OFFICE + "forward", ODD)),
    "office, few views": Case(
        "office", (OFFICE + "reverse", slice(0, None, 4)), (OFFICE + "reverse", slice(2, None, 4))
    ),
    "office, fisheye": Case("office", (OFFICE + "reverse", EVEN), (OFFICE + "reverse", ODD), True),
    "track": Case("track", ("first lap", ALL), ("second lap", slice(0, None, 3))),
}


def simulate_fisheye(rgb):
    """Apply barrel distortion inside a black ring."""
    y, x = np.mgrid[-1:1:448j, -1.25:1.25:448j]
    radius = np.hypot(y, x)
    scale = 1.1 * np.tan(0.9 * np.minimum(radius, 1)) / np.tan(0.9) / radius
    rows, columns = (np.clip((axis * scale + 1) * 223.5, 0, 447).astype(int) for axis in (y, x))
    distorted = np.asarray(Image.fromarray(rgb).resize((448, 448)))[rows, columns]
    return (distorted * np.clip(12 * (1 - radius), 0, 1)[..., None]).astype(np.uint8)


def load_images(data, source):
    """Return a list of images for each place."""
    if source in LAPS:
        with av.open(str(data / TRACK)) as video:
            frames = islice(video.decode(video=0), LAPS[source][-1])
            images = [frame.to_ndarray(format="rgb24") for frame in frames]
        return [images[start:end] for start, end in pairwise(LAPS[source])]
    return [
        [np.asarray(Image.open(path).convert("RGB")) for path in sorted(place.iterdir())]
        for place in sorted((data / source).iterdir())
    ]


class Benchmark:
    def __init__(self, data, cache_directory):
        self.data, self.cache_directory = data, cache_directory
        self.session = Encoder.create(16, Cores()).load(Cores())
        self.get_tokens = cache(self._load_tokens)

    def _load_tokens(self, source, fisheye):
        path = (
            self.cache_directory
            and self.cache_directory / f"{Path(source).name}{'_fisheye' * fisheye}.pickle"
        )
        if path and path.exists():
            return pickle.loads(path.read_bytes())
        distort, resize = simulate_fisheye if fisheye else np.asarray, self.session.encoder.resize_image
        tokens = [
            [self.session.encode_image(resize(distort(rgb)))[-1:].copy() for rgb in images]
            for images in load_images(self.data, source)
        ]
        if path:
            path.write_bytes(pickle.dumps(tokens))
        return tokens

    def evaluate_fold(self, case, known_places, matching):
        """Return AUROC, naming accuracy, and the fractions accepted and rejected at each of MARGINS."""
        train, test = (
            [frames[selection] for frames in self.get_tokens(source, case.fisheye)]
            for source, selection in (case.train, case.test)
        )
        views = [(str(place), tokens) for place in known_places for tokens in train[place]]
        atlas = Atlas(
            [place for place, _ in views],
            Gallery.from_snapshots(
                [Snapshot("", 0.0, b"", compute_descriptor(tokens)) for _, tokens in views]
            ),
            np.array([compute_cells(tokens) for _, tokens in views]),
        )
        level = atlas.estimate_impostor_level(self.session, matching)
        places = np.array([place for place, frames in enumerate(test) for _ in frames])
        matches = [atlas.match(tokens, self.session, matching)[0] for frames in test for tokens in frames]
        is_known, all_margins = np.isin(places, known_places), replace(matching, margin=MARGINS)
        scores = np.array([match.compute_score(level, matching) for match in matches])
        is_rejected = np.array([match.compute_score(level, all_margins) >= 1 for match in matches])
        return (
            compute_auroc(scores[is_known], scores[~is_known]),
            np.mean(np.array([int(match.place) for match in matches])[is_known] == places[is_known]),
            1 - is_rejected[is_known].mean(axis=0),
            is_rejected[~is_known].mean(axis=0),
        )

    def evaluate(self, matching, split_names):
        """Return the metrics by case and split, averaged over the split's folds."""
        metrics = {}
        for name, case in CASES.items():
            splits = build_splits(len(self.get_tokens(case.train[0], case.fisheye)))
            for split in split_names:
                results = [self.evaluate_fold(case, known_places, matching) for known_places in splits[split]]
                metrics[name, split] = [np.mean(column, axis=0) for column in zip(*results, strict=True)]
        return metrics


def build_splits(place_count):
    """Return, by split, the known places of each fold."""
    places = list(range(place_count))
    return {
        "half": [places[0::2], places[1::2]],
        "one": [[place] for place in places[::2]],
        "two": [[place, place + place_count // 2] for place in places[: place_count // 2]],
        "all but one": [[place for place in places if place != unknown] for unknown in places[1::2]],
    }


def select_margins(metrics):
    """Return, by set, the index of the margin that is best on the other sets, and its balanced accuracy."""
    curves = {}
    for (name, _), (_, _, accepted, rejected) in metrics.items():
        curves.setdefault(CASES[name].data_set, []).append((accepted + rejected) / 2)
    means = {name: np.mean(set_curves, axis=0) for name, set_curves in curves.items()}
    indices = {name: sum(means[other] for other in means if other != name).argmax() for name in means}
    return indices, {name: means[name][indices[name]] for name in means}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ablate", action="store_true", help="remove each component of the method in turn")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the tokens for the next run")
    arguments = parser.parse_args()
    benchmark, default = Benchmark(arguments.data, arguments.cache), MatchingParameters()
    if arguments.ablate:
        for name, overrides in {"the default": {}, **ABLATIONS}.items():
            _, accuracies = select_margins(benchmark.evaluate(replace(default, **overrides), ["half"]))
            details = ", ".join(f"{data_set} {accuracy:.3f}" for data_set, accuracy in accuracies.items())
            print(f"{name:14} {np.mean(list(accuracies.values())):.3f}: {details}", flush=True)
        return
    metrics = benchmark.evaluate(default, list(build_splits(2)))
    indices, _ = select_margins(metrics)
    print(
        "Margins chosen without:",
        ", ".join(f"{name} {MARGINS[index]:.4f}" for name, index in indices.items()),
    )
    print(f"{'':31} AUROC  named  accepted, rejected, balanced: set left out | default margin")
    for (name, split), (auroc, named, accepted, rejected) in metrics.items():
        left_out, at_default = (
            f"{accepted[index]:.3f}  {rejected[index]:.3f}  {(accepted[index] + rejected[index]) / 2:.3f}"
            for index in (indices[CASES[name].data_set], np.abs(MARGINS - default.margin).argmin())
        )
        print(f"{name:18} {split:12} {auroc:.3f}  {named:.3f}  {left_out} | {at_default}")


if __name__ == "__main__":
    main()
