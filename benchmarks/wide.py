"""What hundreds of channels cost `learn`, and whether one channel's fault fades among them. Simulated.

python benchmarks/wide.py CHANNELS...
"""

import resource
import sys
import time

import numpy as np
from measurement import describe_processor

import neophobe

READING = neophobe.ReadOptions(rate=100)


def simulate_machine(seed, channels, rows=1000, fault=0.0):
    """Each channel follows one of a tenth as many sinusoids, with noise of 0.05."""
    random, source_count = np.random.default_rng(seed), channels // 10
    phases = np.arange(rows)[:, None] / 100 * np.linspace(2, 9, source_count) + random.uniform(
        0, 7, source_count
    )
    values = np.sin(phases[:, np.arange(channels) % source_count] + np.arange(channels))
    values[rows // 2 :, 7] += fault
    return values + random.normal(0, 0.05, values.shape)


print(describe_processor())
for channels in map(int, sys.argv[1:]):
    start_time = time.process_time()
    model = neophobe.learn([simulate_machine(seed, channels) for seed in range(3)], reading=READING)
    seconds, memory = (
        time.process_time() - start_time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    )
    normal, faulty = (
        model.check(simulate_machine(9, channels, fault=fault), reading=READING) for fault in (0, 1)
    )
    print(
        f"{channels} channels: learned in {seconds:.1f} processor seconds and {memory:.2f} GB; "
        f"{len(normal.events)} false events; a fault of 1 scores {faulty.scores['score'][550:].median():.1f}",
        flush=True,
    )
