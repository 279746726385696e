import numpy as np

from neophobe.data import CAMERA, Block, Frame, Run
from neophobe.detectors.protocol import Training
from neophobe.detectors.sampling import sample_frames
from neophobe.support.compute import Cores


def test_frames_beyond_max_count_are_subsampled_evenly_with_a_warning():
    frames = [Frame.from_rgb("eye", index / 10, np.full((2, 2, 3), index, np.uint8)) for index in range(100)]
    blocks, warnings = [Block.from_frames(frames[start : start + 7]) for start in range(0, 100, 7)], []
    run = Run("run", 10, lambda: iter(blocks), list)
    training = Training([run], {"eye": CAMERA}, [], Cores(), warn=warnings.append)
    sample = sample_frames(training, "eye", lambda rgb: rgb[0, 0, :1], max_count=30)
    assert sample.values.ravel().tolist() == list(range(0, 100, 4))
    assert round(sample.period, 6) == 0.1 and "one frame in 4" in warnings[0]
