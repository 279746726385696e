"""A simulated pick-and-place task of two joints, and the ways in which it fails."""

import numpy as np
import polars as pl

RATE_HZ = 25
# Each maps the progress of a good episode, from 0 to 1, to the progress of a failed one at the same times.
FAILURES = {
    "stalled": lambda progress: progress.clip(max=0.3),
    "idle": np.zeros_like,
    "aborted": lambda progress: progress[: len(progress) // 2],
    "dithering": lambda progress: np.minimum(progress, 0.35 + 0.08 * np.cos(40 * progress)),
    "reversed": lambda progress: progress[::-1],
}


def simulate_episode(seed, failure=None, load=0.0, hold_s=0):
    """Return an episode of 5 to 7 s. `load` is added to the lift's effort, and `hold_s` extends its end."""
    random = np.random.default_rng(seed)
    progress = np.linspace(0, 1, round(RATE_HZ * random.uniform(5, 7)))
    progress = FAILURES[failure](progress) if failure else progress
    progress = np.pad(progress, (0, hold_s * RATE_HZ), "edge")
    target = 1 + random.normal(0, 0.03)
    reach = np.interp(progress, [0, 0.3, 0.4, 0.8, 1], [0, target, target, -0.5, -0.5])
    lift = np.interp(progress, [0, 0.4, 0.6, 0.9, 1], [0, 0, 0.7 * target, 0.7 * target, 0.2])
    noise = random.normal(0, 0.004, (3, len(progress)))
    return pl.DataFrame(
        {
            "time": np.arange(len(progress)) / RATE_HZ,
            "reach/position": reach + noise[0],
            "lift/position": lift + noise[1],
            "lift/effort": 2 * np.cos(lift) + 10 * noise[2] + load,
        }
    )


def write_episodes(directory, seeds, prefix="run", **options):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{prefix}{seed}.csv" for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        simulate_episode(seed, **options).write_csv(path)
    return paths
