"""Compares the hazard detector's speed and AUROC with anomalib's, in one run.

    make benchmark [DATA=DIRECTORY]

DATA holds labels.csv, and train/ and test/ with image directories at 10 frames a second. Without it the
frames are simulated. neophobe is timed as a whole command; the peers without their start-up and trainer.
"""

import csv
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(CI="true", HF_HUB_DISABLE_TELEMETRY="1")  # CI disables OpenVINO's telemetry

import numpy as np
import openvino
import torch
from anomalib.models import AnomalyDINO, Patchcore
from measurement import describe_processor, measure_command, measure_seconds
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.v2.functional import to_dtype, to_image

from neophobe.demo import simulation

TRAIN_FRAME_COUNT, PATCHCORE_FRAME_COUNT, BATCH_SIZE = 350, 100, 8
STRIDE = 3  # the peers are too slow to score every frame
REPEAT_COUNT = 3  # for the two fast methods, whose minimum time is reported


def subsample(items, count):
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def iter_labelled_frames(data):
    """Yield the path of each test frame, and whether it shows a hazard."""
    with (data / "labels.csv").open() as file:
        for row in csv.DictReader(file):
            paths = sorted((data / "test" / row["recording"]).iterdir())
            for path in paths[round(10 * float(row["start"])) : round(10 * float(row["end"]))]:
                if row["label"] != "unsure":
                    yield path, row["label"] != "normal"


def iter_batches(peer, paths, size):
    for start in range(0, len(paths), size):
        images = [
            to_dtype(to_image(Image.open(path).convert("RGB")), scale=True)
            for path in paths[start : start + size]
        ]
        yield torch.stack([peer.pre_processor.transform(image) for image in images])


def fit_peer(peer, paths):
    peer.train()
    for batch in iter_batches(peer, paths, BATCH_SIZE):
        peer.model(batch)
    peer.fit()
    return peer.eval()


def copy_frames(paths, directory):
    for index, path in enumerate(paths):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / path.parent.name / f"{index}{path.suffix}")
    return directory


def simulate_data(data):
    for split, first_index in (("train", 0), ("test", 1000)):
        (data / split / "run").mkdir(parents=True)
        for index in range(900):
            obstacle = 1.5 + index % 50 / 10 if split == "test" and index >= 600 else None
            sway = 14 * np.sin(index / 7), 7 * np.sin(index / 5)
            rgb = simulation.render_image((first_index + index) / 10, "rock", sway, 1.0, obstacle=obstacle)
            Image.fromarray(rgb).save(data / split / "run" / f"{index:04}.jpg")
    (data / "labels.csv").write_text("recording,start,end,label\nrun,0,60,normal\nrun,60,90,crate\n")
    print("The frames are simulated.")
    return data


def main(data, directory):
    train = subsample(sorted(data.glob("train/*/*")), TRAIN_FRAME_COUNT)
    test, labels = zip(*iter_labelled_frames(data), strict=True)
    measure_command("learn", copy_frames(train, directory / "train"), "-o", directory / "model")
    arguments = (directory / "model", copy_frames(test, directory / "test"), "-o", directory / "out")
    check_s = min(
        measure_command("check", *arguments, "--no-report", "--again")[0] for _ in range(REPEAT_COUNT)
    )
    frame_s, scores = check_s / len(test), {}
    for path in directory.glob("out/*/scores.csv"):
        with path.open() as file:
            scores |= {
                int(Path(row["item"]).stem): float(row["score"])
                for row in csv.DictReader(file)
                if row["item"]
            }
    print(f"{len(train)} training and {len(test)} test frames; AUROC is on one test frame in {STRIDE}")
    auroc = roc_auc_score(labels[::STRIDE], [scores[index] for index in range(0, len(test), STRIDE)])
    test, labels = test[::STRIDE], labels[::STRIDE]
    print(f"neophobe: {frame_s * 1e3:.1f} ms per frame, AUROC {auroc:.3f}", flush=True)

    def compare(name, peer, score_batch, repeat_count=1):
        peer_scores = []

        def score_all():
            peer_scores[:] = [np.ravel(score_batch(batch)) for batch in iter_batches(peer, test, 1)]

        peer_s = measure_seconds(score_all, repeat_count) / len(test)
        auroc = roc_auc_score(labels, np.concatenate(peer_scores))
        print(
            f"{name}: {peer_s * 1e3:.0f} ms per frame ({peer_s / frame_s:.1f} times ours), AUROC {auroc:.3f}",
            flush=True,
        )

    default = fit_peer(AnomalyDINO(), train)
    compare("AnomalyDINO", default, lambda batch: default.model(batch).pred_score)
    coreset = fit_peer(AnomalyDINO(coreset_subsampling=True), train)
    torch.onnx.export(
        coreset.model, (next(iter_batches(coreset, test, 1)),), directory / "peer.onnx", dynamo=False
    )
    exported = openvino.Core().compile_model(directory / "peer.onnx", "CPU")
    compare("its coreset in OpenVINO", coreset, lambda batch: exported(batch.numpy())[0], REPEAT_COUNT)

    subset, patchcore = subsample(train, PATCHCORE_FRAME_COUNT), Patchcore()
    learn_s, _ = measure_command(
        "learn", copy_frames(subset, directory / "subset"), "-o", directory / "model"
    )
    patchcore_s = measure_seconds(lambda: fit_peer(patchcore, subset))
    print(
        f"learning: {learn_s:.1f} s; PatchCore {patchcore_s:.0f} s ({patchcore_s / learn_s:.0f} times ours)"
    )


if __name__ == "__main__":
    print(describe_processor())
    with tempfile.TemporaryDirectory() as work_directory, torch.no_grad():
        main(
            Path(sys.argv[1]) if sys.argv[1:] else simulate_data(Path(work_directory, "data")),
            Path(work_directory),
        )
