"""The figures of docs/findings/traces.md, in CPU seconds.

python benchmarks/traces.py curves
python benchmarks/traces.py synth [TRACE ...]
python benchmarks/traces.py scale [TOKENS ...]
"""

import base64
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from moesim.trace import curves, load_trace, statistics
from moesim.trace.fit import fit
from moesim.trace.synth import synthesise

GRANITE = Path(__file__).parent.parent / "traces" / "granite-chat.safetensors"
REQUEST_TOKENS = 1000
PEAK = "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"


def best_of_three(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def time_curves() -> None:
    """Every size at once, against libcachesim's own C loop over the same accesses at 16 sizes."""
    import libcachesim

    granite = load_trace(GRANITE)
    for name, trace in (("Granite", granite), ("synthetic DeepSeek-V3", synthesise(58, 256, 8, 16, 0, 256))):
        ids, items = trace.ids[trace.decode], trace.layers * trace.experts
        accesses = (ids + np.arange(trace.layers)[:, None] * trace.experts).ravel()
        records = np.zeros(len(accesses), "u4,u8,u4,i8")  # oracleGeneral: time, id, size, next access
        records["f1"], records["f2"], records["f3"] = accesses, 1, -1
        order = np.argsort(accesses, kind="stable")
        again = accesses[order[1:]] == accesses[order[:-1]]
        records["f3"][order[:-1][again]] = order[1:][again] + 1
        with TemporaryDirectory() as folder:
            records.tofile(path := f"{folder}/trace.bin")
            for curve, peer in ((curves.lru, libcachesim.LRU), (curves.belady, libcachesim.Belady)):

                def native(peer: type = peer, path: str = path, items: int = items) -> None:
                    for sixteenths in range(1, 17):
                        reader = libcachesim.TraceReader(path, libcachesim.TraceType.ORACLE_GENERAL_TRACE)
                        peer(items * sixteenths // 16, hashpower=16).process_trace(reader)

                ours, theirs = best_of_three(lambda: curve(ids, trace.experts)), best_of_three(native)  # noqa: B023
                print(f"{name}, {curve.__name__}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}×")


def check_synthesis(*paths: str) -> None:
    """The largest gap in hit rate at any budget from 25% to 75%, for each of 20 seeds."""
    seconds = best_of_three(lambda: synthesise(58, 256, 8, 128, 128, 128, groups=8, top_groups=4))
    print(f"DeepSeek-V3, 32,768 tokens: {seconds:.2f} s")
    for path in paths or [GRANITE]:
        trace = load_trace(path)
        real, fitted = statistics.sample(trace, 2**23), fit(trace)
        shape = (trace.layers, trace.experts, trace.top_k, len(real.lengths))
        made = [synthesise(*shape, 0, real.lengths, seed, fitted).ids for seed in range(20)]
        print(Path(path).name)
        for curve in (curves.lru, curves.layer_lru):
            gaps = np.array([curve(ids, trace.experts) for ids in made]) - curve(real.ids, trace.experts)
            worst = 100 * np.abs(gaps[:, gaps.shape[1] // 4 : 3 * gaps.shape[1] // 4 + 1]).max(axis=1)
            print(f"  {curve.__name__}: median {np.median(worst):.1f} points, worst {worst.max():.1f}")
        mine, theirs = (statistics.affinity(ids, trace.experts).mean() for ids in (made[0], real.ids))
        print(f"  affinity: {mine:.1%}, against {theirs:.1%} real")


def time_scale(*sizes: str) -> None:
    """Each command in a process of its own, on 48 layers × top-8 of 128 experts. Peak memory needs Linux."""
    block = synthesise(48, 128, 8, 20, 0, REQUEST_TOKENS).ids.reshape(20, REQUEST_TOKENS, 48, 8)
    writers: dict[str, Callable[..., None]] = {"vllm.jsonl": _responses, "int32.npy": _array, "rows.csv": _rows}
    writers["weights.csv"] = partial(_rows, weights=b",9 7 5 4 3 2 1 1")
    for tokens in map(int, sizes or (100_000, 1_000_000)):
        requests = [block[number % len(block)] for number in range(tokens // REQUEST_TOKENS)]
        with TemporaryDirectory() as folder:
            for name, write in writers.items():
                with Path(folder, name).open("wb") as file:
                    write(file, requests)
                _measure(tokens, folder, "import", name, "-o", "trace.safetensors", "--force")
                Path(folder, name).unlink()
            _measure(tokens, folder, "inspect", "trace.safetensors", "--force")
            _measure(tokens, folder, "export", "trace.safetensors", "-o", "trace.parquet")


def _responses(file: io.BufferedWriter, requests: list[np.ndarray]) -> None:
    for ids in requests:
        np.save(array := io.BytesIO(), ids.astype(np.uint8))
        choice = {"routed_experts": base64.b64encode(array.getvalue()).decode()}
        usage = {"prompt_tokens": 200, "completion_tokens": len(ids) - 199}
        file.write(json.dumps({"choices": [choice], "usage": usage}).encode() + b"\n")


def _array(file: io.BufferedWriter, requests: list[np.ndarray]) -> None:
    shape = (len(requests), *requests[0].shape)
    np.lib.format.write_array_header_1_0(file, {"descr": "<i4", "fortran_order": False, "shape": shape})
    file.writelines(ids.astype("<i4").tobytes() for ids in requests)


def _rows(file: io.BufferedWriter, requests: list[np.ndarray], weights: bytes = b"") -> None:
    file.write(b"request,token,layer,e0,e1,e2,e3,e4,e5,e6,e7" + b",weights" * bool(weights) + b"\n")
    np.savetxt(
        text := io.BytesIO(),
        np.c_[np.indices((REQUEST_TOKENS, 48)).reshape(2, -1).T, requests[0].reshape(-1, 8)],
        "%d",
        ",",
    )
    lines = [line + weights + b"\n" for line in text.getvalue().splitlines()]
    file.writelines((b"%d," % number).join([b"", *lines]) for number in range(len(requests)))


def _measure(tokens: int, folder: str, *words: str) -> None:
    program = f"import sys; {PEAK}; runpy.run_module('moesim', run_name='__main__')"
    before = os.times()
    done = subprocess.run([sys.executable, "-c", program, "trace", *words], cwd=folder, capture_output=True, check=True)
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    peak = int(done.stderr.split(b"VmHWM:")[1].split()[0]) * 1024
    print(f"{tokens:>9,} tokens  {' '.join(words[:2]):<26}{seconds:>6.1f} s {peak / 1e6:>6.0f} MB", flush=True)


if __name__ == "__main__":
    {"curves": time_curves, "synth": check_synthesis, "scale": time_scale}[sys.argv[1]](*sys.argv[2:])
