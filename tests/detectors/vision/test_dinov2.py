import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import neophobe
from neophobe.demo import simulation
from neophobe.detectors.vision import dinov2
from neophobe.detectors.vision.encoder import Encoder
from neophobe.detectors.vision.tokens import (
    OUTPUT_BLOCKS,
    dequantize_tokens,
    normalize_vectors,
    quantize_bank,
)
from neophobe.inference.graph_builder import convert_int8_to_float
from neophobe.inference.network import Network
from neophobe.support.compute import Cores

IMAGE = simulation.render_image(3.0, "brick", (5, 0), 1.0, obstacle=1.5)


def copy_encoder(encoder, transform_graph=bytes):
    """Return a copy of `encoder` that has no cached inference session."""
    return replace(
        encoder,
        network=Network(transform_graph(encoder.network.graph)),
        product_network=Network(transform_graph(encoder.product_network.graph)),
    )


@pytest.mark.extended
@pytest.mark.parametrize("grid_size", [16, 24])
def test_tokens_match_the_reference_implementation(grid_size):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.Dinov2Model.from_pretrained(dinov2.REPOSITORY).eval()
    encoder = Encoder.create(grid_size, Cores())
    image = encoder.resize_image(IMAGE)
    pixels = torch.tensor((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    with torch.no_grad():
        states = reference(pixels.permute(2, 0, 1)[None], output_hidden_states=True).hidden_states
        expected = np.array([reference.layernorm(states[block])[0, 1:].numpy() for block in OUTPUT_BLOCKS])
    actual = normalize_vectors(dequantize_tokens(encoder.load(Cores()).encode_image(image)))
    cosines = (actual * normalize_vectors(expected @ dinov2.build_rotation_matrix())).sum(axis=2)
    assert (cosines.mean(axis=1) > 0.98).all()
    assert np.quantile(cosines, 0.01) > 0.93


def test_tokens_do_not_depend_on_the_thread_count():
    encoder = Encoder.create(16, Cores())
    image = encoder.resize_image(IMAGE)
    np.testing.assert_array_equal(
        *(encoder.load(Cores(threads=count)).encode_image(image) for count in (1, 2))
    )


def test_encoder_that_differs_from_its_reference_tokens_is_rejected():
    encoder = copy_encoder(Encoder.create(16, Cores()))
    with pytest.raises(neophobe.NeophobeError, match="cannot be trusted"):
        replace(encoder, reference_tokens=encoder.reference_tokens[::-1]).load(Cores())


@pytest.mark.parametrize("faulty_operator", [b"DynamicQuantizeMatMul", b"MatMulInteger"])
def test_incorrect_int8_arithmetic_falls_back_to_floats(faulty_operator, monkeypatch, caplog):
    encoder = Encoder.create(16, Cores())
    image = encoder.resize_image(IMAGE)
    expected = encoder.load(Cores()).encode_image(image)[-1]

    class FaultySession(onnxruntime.InferenceSession):
        def __init__(self, graph, *arguments, **options):
            super().__init__(graph, *arguments, **options)
            self.is_faulty = faulty_operator in graph

        def run(self, *arguments):
            return [output // 2 if self.is_faulty else output for output in super().run(*arguments)]

    monkeypatch.setattr(onnxruntime, "InferenceSession", FaultySession)
    session = copy_encoder(encoder).load(Cores())
    assert "floats" in caplog.text
    _, distances = session.find_nearest(
        session.encode_image(image)[-1], quantize_bank(dequantize_tokens(expected))
    )
    assert distances.mean() < 0.02


@pytest.mark.extended
def test_float_graph_gives_the_same_alarms(robot_model, bad_run):
    """This runs the GPU's graph on the CPU, and so does not test CUDA."""
    hazard, signals = robot_model.detectors
    float_encoder = copy_encoder(hazard.detector.encoder, convert_int8_to_float)
    float_hazard = replace(hazard, detector=replace(hazard.detector, encoder=float_encoder))
    float_model = replace(robot_model, detectors=(float_hazard, signals))
    assert float_model.check(bad_run).scores["alarm"].equals(robot_model.check(bad_run).scores["alarm"])


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="there is a GPU")
def test_unavailable_gpu_is_an_error(command, robot_model_file, bad_run, tmp_path):
    process = command("check", robot_model_file, bad_run, "-o", tmp_path, "--device", "cuda")
    assert (process.returncode, "onnxruntime-gpu" in process.stderr) == (2, True)


@pytest.mark.extended
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_cpu_without_vnni_gives_the_same_score(robot_model, robot_model_file, tmp_path):
    np.save(frame_path := tmp_path / "frame.npy", IMAGE)
    script = (
        "import sys, numpy, neophobe; monitor = neophobe.load(sys.argv[1]).monitor(threads=1);"
        "print(monitor.frame(numpy.load(sys.argv[2]), 0.0).scores['hazard'])"
    )
    arguments = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script, robot_model_file, frame_path]
    emulated_score = float(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert emulated_score == pytest.approx(robot_model.monitor().frame(IMAGE, 0.0).scores["hazard"], rel=0.03)
