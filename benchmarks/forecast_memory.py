"""Peak memory of fitting forecasts at DeepSeek-V3's width: python benchmarks/forecast_memory.py [LAYERS] [REQUESTS]

The activations are noise, made as they are read. By default there are enough to fill the fit's limit on tokens.
"""

import resource
import sys
import time

import numpy as np

from moesim.forecast import Activations, add_forecasts, choose_profile
from moesim.trace import Trace

EXPERTS, TOP_K, HIDDEN, TOKENS = 256, 8, 7168, 256


class Noise:
    def __init__(self, width: int) -> None:
        self.values = np.random.default_rng(0).standard_normal((4099, width), np.float32)

    def __getitem__(self, tokens: slice) -> np.ndarray:
        return self.values.take(np.arange(tokens.start, tokens.stop), axis=0, mode="wrap")


def main(layers: int = 4, requests: int = 150) -> None:
    rng = np.random.default_rng(0)
    ids = (rng.integers(EXPERTS, size=(requests, TOKENS, layers, 1)) + np.arange(TOP_K)) % EXPERTS
    trace = Trace.from_requests(list(ids.astype(np.int16)), EXPERTS, profile=choose_profile(requests))
    gate = rng.standard_normal((EXPERTS, HIDDEN), np.float32) / HIDDEN**0.5
    add_forecasts(trace, Activations([Noise(HIDDEN)] * layers, [Noise(EXPERTS)] * layers, [gate] * layers))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{layers} layers, {trace.tokens:,} tokens: peak {peak / 1e9:.2f} GB, {time.process_time():.0f} CPU-seconds")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
