"""A complete plug-in: a modality for vibration spectra, and a detector for it."""

import re
import zlib
from dataclasses import dataclass

import numpy as np

from neophobe import NeophobeError
from neophobe.data import Array, Frame
from neophobe.detectors.protocol import Detector, Explanation, Learned, Method, Policy, Role, Scores, Trace
from neophobe.imaging.stills import encode_jpeg
from neophobe.modalities import FrameFault, Modality

BIN_COUNT = 32
MESSAGE_TYPE = "sensor_msgs/msg/ChannelFloat32"


def render_spectrum(spectrum):
    """Draw a bar for each bin."""
    is_bar = np.linspace(3, 0, 96)[:, None] < spectrum.repeat(4)
    return np.where(is_bar[..., None], np.uint8([20, 70, 140]), np.uint8(255))


def add_peak(spectrum, height, seed):
    return spectrum + height * (np.arange(BIN_COUNT) == seed % BIN_COUNT)


class SpectrumModality(Modality):
    name = "spectrum"
    message_types = re.compile(MESSAGE_TYPE)
    default_detectors = ("spectrum",)
    keeps_latest = False
    faults = {"peak": FrameFault(add_peak, (0.001, 1.0), "{:g} high")}  # noqa: RUF012

    def create_decoder(self, topic, warn):
        return lambda time, fields: [self.create_frame(topic, time, fields["values"])]

    def create_frame(self, stream, time, value):
        spectrum = np.array(value, np.float32)
        if spectrum.shape != (BIN_COUNT,):
            raise NeophobeError(f"A spectrum has {BIN_COUNT} bins, not the shape {spectrum.shape}.")
        return Frame(stream, time, lambda: spectrum, zlib.crc32(spectrum.data), render=render_spectrum)

    def encode_message(self, payload):
        return MESSAGE_TYPE, {"name": "amplitude", "values": payload}

    def simulate(self, scene, step, is_anomalous=False):
        spectrum = np.random.default_rng([scene, step]).normal(np.linspace(1, 0.2, BIN_COUNT), 0.01)
        return add_peak(spectrum, 2.0 * is_anomalous, 20)


@dataclass(frozen=True, eq=False)
class SpectrumDetector(Detector):
    """Scores the largest deviation of any bin from the median spectrum."""

    kind, role = "spectrum", Role("vibration", "spectrum")

    stream: str
    policy: Policy
    median: Array

    def start(self, threshold, cores):
        def score(block):
            frames = block.get_frames(self.stream)
            deviations = np.abs([frame.payload - self.median for frame in frames])
            details = [f"bin {index}" for index in deviations.argmax(axis=1)]

            def explain(row):
                return Explanation(f"a peak in {details[row]}", {}, {"frame": encode_jpeg(frames[row].rgb)})

            values = deviations.max(axis=1) / threshold
            return Scores(block.get_times(self.stream), values, details, explain, frames)

        return score


def learn_stream(training, stream):
    runs = [[f for block in run.frames() for f in block.get_frames(stream)] for run in training.runs]
    spectra = [np.array([frame.payload for frame in frames]) for frames in runs]
    traces = []
    for index, (run, frames) in enumerate(zip(training.runs, runs, strict=True)):
        others = np.concatenate(spectra[:index] + spectra[index + 1 :])
        scores = np.abs(spectra[index] - np.median(others, axis=0)).max(axis=1)
        traces.append(Trace(run.name, np.array([frame.time for frame in frames]), scores))
    median = np.median(np.concatenate(spectra), axis=0)
    return Learned(SpectrumDetector(stream, Policy(rise=0.2, fall=0.2), median), traces)


def learn(training):
    return [learn_stream(training, stream) for stream in training.get_streams(SpectrumModality.name)]


METHOD = Method((SpectrumDetector,), learn)
