"""Time and memory of the camera detectors on simulated frames, relative to the encoder pass alone.

python benchmarks/camera.py [frame] [memory] [large] [places] [hour] [start]
"""

import io
import itertools
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
from measurement import describe_processor, measure_command, measure_python, measure_seconds
from PIL import Image, ImageDraw
from rosbags.rosbag2 import Writer

import neophobe
from neophobe.demo import simulation
from neophobe.recordings.ros import load_standard_types
from neophobe.support.compute import Cores

FRAME_COUNT = 300


def render_images(count, size=(640, 480), offset=0.0):
    for index in range(count):
        rgb = simulation.render_image(
            offset + index / 10, "rock", (14 * np.sin(index / 7), 7 * np.sin(index / 5)), 1.0
        )
        yield Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC)


def render_place(place, count):
    """Return the frames of a pan along a wall of coloured shapes."""
    rng = np.random.default_rng(place)
    wall = Image.new("RGB", (320 + 6 * count, 240), tuple(rng.integers(0, 255, 3).tolist()))
    draw = ImageDraw.Draw(wall)
    for x, y, radius, sides in rng.integers((0, 0, 5, 3), (wall.width, 240, 50, 8), (count, 4)).tolist():
        draw.regular_polygon((x, y, radius), sides, x, tuple(rng.integers(0, 255, 3).tolist()))
    return (wall.crop((6 * index, 0, 6 * index + 320, 240)) for index in range(count))


def write_jpegs(directory, count, offset=0.0):
    directory.mkdir()
    for index, image in enumerate(render_images(count, offset=offset)):
        image.save(directory / f"{index}.jpg", quality=85)
    return directory


def write_video(path, images, rate, loop_count=1):
    images = iter(images)
    first = next(images)
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate, {"preset": "veryfast", "bf": "0"})
        video.codec_context.width, video.codec_context.height = first.size
        frames = (av.VideoFrame.from_image(image) for image in itertools.chain([first], images))
        packets = [packet for frame in itertools.chain(frames, [None]) for packet in video.encode(frame)]
        for index, packet in enumerate(packets * loop_count):
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = video, packet.time_base, packet.is_keyframe
            copy.pts = copy.dts = index
            container.mux(copy)
    return path


def write_raw_bag(path, count):
    store, name = load_standard_types(), "sensor_msgs/msg/Image"
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](0, 0), "")
    with Writer(path, version=9) as writer:
        connection = writer.add_connection("/camera", name, typestore=store)
        for index, image in enumerate(render_images(count)):
            pixels = np.asarray(image)[..., ::-1].ravel()
            message = store.types[name](header, 480, 640, "bgr8", 0, 1920, pixels)
            writer.write(connection, 10**18 + index * 10**8, store.serialize_cdr(message, name))
    return path


def measure_encoder(model):
    """Return the encoder's seconds per frame on two cores: the faster of two threads and two workers."""
    encoder = model.detectors[0].detector.encoder
    images = [encoder.resize_image(np.asarray(image)) for image in render_images(60)]
    threaded, single = encoder.load(Cores(threads=2)), encoder.load(Cores())
    threaded_s = measure_seconds(lambda: [threaded.encode_image(image) for image in images], 3)
    parallel_s = measure_seconds(lambda: Cores(2).map(single.encode_image, images), 3)
    return min(threaded_s, parallel_s) / len(images)


def print_frame_time(label, frame_s, encoder_s):
    print(
        f"{label:44} {frame_s * 1e3:6.1f} ms per frame, {frame_s / encoder_s:.2f} times the encoder",
        flush=True,
    )


def measure_frame_time(directory):
    good, today = (
        write_jpegs(directory / "good", FRAME_COUNT),
        write_jpegs(directory / "today", FRAME_COUNT, 31.3),
    )
    learn_s, _ = measure_command("learn", good, "-o", directory / "model")
    check_s, _ = measure_command("check", directory / "model", good, "-o", directory / "out", "--no-report")
    print(f"learn {learn_s:.1f} s, check {check_s:.1f} s of the same frames: {learn_s / check_s:.2f} times")
    model = neophobe.load(directory / "model")
    encoder_s = measure_encoder(model)
    print_frame_time("the encoder alone", encoder_s, encoder_s)
    print_frame_time(
        "Model.check, 640x480 JPEG", measure_seconds(lambda: model.check(today), 3) / FRAME_COUNT, encoder_s
    )
    print_frame_time("the command, start-up included", check_s / FRAME_COUNT, encoder_s)
    jpegs = [(today / f"{index}.jpg").read_bytes() for index in range(FRAME_COUNT)]

    def run_monitor():
        monitor = model.monitor()
        for index, jpeg in enumerate(jpegs):
            monitor.frame(Image.open(io.BytesIO(jpeg)), index / 10)

    print_frame_time(
        "Monitor.frame, decoding included", measure_seconds(run_monitor, 2) / FRAME_COUNT, encoder_s
    )


def measure_memory(directory):
    for loop_count in (1, 10):
        video = write_video(directory / "run.mp4", render_images(FRAME_COUNT), 10, loop_count)
        _, learn_mb = measure_command("learn", video, "-o", directory / "model")
        _, check_mb = measure_command("check", directory / "model", video, "-o", directory / "out", "--again")
        print(
            f"{FRAME_COUNT * loop_count} frames: learn {learn_mb:.0f} MB, check {check_mb:.0f} MB", flush=True
        )


def measure_large_inputs(directory):
    model = neophobe.learn(write_jpegs(directory / "good", FRAME_COUNT))
    video = write_video(directory / "run.mp4", render_images(200, (1920, 1080)), 30)
    bag = write_raw_bag(directory / "bag", 200)
    large_model = neophobe.learn(directory / "good", end=4, settings={"size": 448})
    cases = {
        "Model.check, 1080p H.264": lambda: model.check(video),
        "Model.check, raw 640x480 in a bag": lambda: model.check(bag),
        "the same at size=448": lambda: large_model.check(bag),
    }
    encoder_s = measure_encoder(model)
    frame_times = {label: measure_seconds(case, 2) / 200 for label, case in cases.items()}
    encoder_s = min(encoder_s, measure_encoder(model))
    for label, frame_s in frame_times.items():
        print_frame_time(label, frame_s, encoder_s)


def measure_many_places(directory):
    videos = {f"place{n}": write_video(directory / f"{n}.mp4", render_place(n, 1000), 10) for n in range(50)}
    options = [argument for name, video in videos.items() for argument in ("--place", f"{name}={video}")]
    learn_s, peak_mb = measure_command("learn", *options, "-o", directory / "model")
    size_mb = (directory / "model").stat().st_size / 1e6
    print(
        f"50 places, 50,000 frames: learned in {learn_s:.0f} s and {peak_mb:.0f} MB; model {size_mb:.0f} MB"
    )
    model = neophobe.load(directory / "model")
    hazard_s, total_s = (
        measure_seconds(partial(variant.check, videos["place7"], end=30), 3) / 300
        for variant in (replace(model, detectors=model.detectors[:1]), model)
    )
    print(f"hazard {hazard_s * 1e3:.1f} ms per frame; place adds {total_s / hazard_s - 1:.0%}")
    names = model.check(videos["place7"], end=30).scores.filter(detector="place")["detail"]
    print(f"training frames named correctly: {(names == 'place7').mean():.0%}", flush=True)


def measure_long_recording(directory):
    video = write_video(directory / "hour.mp4", render_images(900), 30, loop_count=120)
    learn_s, peak_mb = measure_command("learn", video, "-o", directory / "model")
    print(f"an hour of 640x480 at 30 Hz: learned in {learn_s / 3600:.0%} of its length, in {peak_mb:.0f} MB")


def measure_start_up(directory):
    numpy_s = min(measure_python("-c", "import numpy")[0] for _ in range(10))
    help_s = min(measure_command("--help")[0] for _ in range(10))
    print(f"--help {help_s * 1e3:.0f} ms, {help_s / numpy_s:.2f} times `import numpy`")


BENCHMARKS = {
    "frame": measure_frame_time,
    "memory": measure_memory,
    "large": measure_large_inputs,
    "places": measure_many_places,
    "hour": measure_long_recording,
    "start": measure_start_up,
}

if __name__ == "__main__":
    print(describe_processor())
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as work_directory:
            BENCHMARKS[name](Path(work_directory))
