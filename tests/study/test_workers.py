"""Sweeps on other processes give the table that one process gives, whatever happens to those processes."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from simulating import BY_HAND, random_ids

import moesim

DIES_ONCE = '''
import os, pathlib, signal
from moesim.policies import Cache

class Mortal(Cache):
    """LRU, whose first run at five slots kills its worker."""
    name = "mortal"

    def start(self):
        marker = pathlib.Path({marker!r})
        if self.world.slots == 5 and os.getpid() != {pid} and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
'''


@pytest.fixture
def sweep(tmp_path):
    """Returns a function that runs it, and checks that a worker really died."""
    (tmp_path / "data").mkdir()
    np.save(trace := tmp_path / "data" / "ids.npy", random_ids(np.random.default_rng(0), 200, 1, 8, 1))
    (plugin := tmp_path / "mortal.py").write_text(DIES_ONCE.format(marker=str(tmp_path / "died"), pid=os.getpid()))
    scenario = BY_HAND | {
        "trace": trace,
        "policies": {"mortal": {"cache": "mortal"}, "belady": {"cache": "belady"}},
        "sweep": {"budget.experts": [2, 3, 4, 5, 6, 7]},
    }
    return lambda **where: moesim.run(scenario, {"model.experts": 8}, plugins=[plugin], **where)


def test_a_killed_local_worker_loses_no_results(sweep, tmp_path):
    pd.testing.assert_frame_equal(sweep(jobs=1), sweep(jobs=2))
    assert (tmp_path / "died").exists()


def test_a_dask_cluster_needs_no_shared_files_and_survives_a_killed_worker(sweep, tmp_path, monkeypatch):
    from distributed import Client

    from moesim.study import dask_cluster

    expected, address_file = sweep(jobs=1), tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", str(address_file)]
    worker = ["worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(tmp_path / "work")]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *role, *common], stderr=subprocess.DEVNULL, cwd=tmp_path)
        for role in (["scheduler", "--port", "0"], worker, worker)
    ]
    pack = dask_cluster._Files.__init__

    def pack_and_remove(files, digests):
        pack(files, digests)
        shutil.rmtree(tmp_path / "data")

    monkeypatch.setattr(dask_cluster._Files, "__init__", pack_and_remove)
    try:
        deadline = time.monotonic() + 120
        while not (address_file.exists() and address_file.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.1)
        with Client(address := json.loads(address_file.read_text())["address"]) as client:
            client.wait_for_workers(2, timeout=120)
        pd.testing.assert_frame_equal(sweep(scheduler=address), expected)
        assert (tmp_path / "died").exists()
    finally:
        for process in processes:
            process.kill()
            process.wait()
