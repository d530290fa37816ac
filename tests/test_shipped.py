"""What comes with moesim works, from a checkout and from a wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import moesim
from moesim.scenario import load_scenario
from moesim.trace import load_trace

ROOT = Path(__file__).parent.parent
SMALL = {"workload.requests": 2, "workload.output_tokens": 6, "workload.warmup": 0, "seeds": 1}


@pytest.mark.parametrize("path", sorted(ROOT.glob("scenarios/*.yaml")), ids=lambda path: path.stem)
def test_each_scenario_runs_at_a_small_size(path):
    comparison = load_scenario(path)
    small = SMALL | {"sweep": {key: values[-1:] for key, values in comparison.written["sweep"].items()}}
    if comparison.runs[0].scenario.faults:
        small["faults.0.at"] = "1 ms"
    table = moesim.run(path, small)
    assert set(table["status"]) == {"ok"}
    assert (table["tokens"] > 0).all()


def test_the_traces_stay_under_30_mb():
    assert sum(path.stat().st_size for path in ROOT.glob("traces/*")) < 30e6


def test_granites_routers_are_less_sure_of_code_than_of_stories():
    variance = load_trace(ROOT / "traces" / "granite-chat.safetensors").request_variance
    code, stories = variance[:20], variance[36:46]  # by their lines in prompts.txt
    assert code.min() > stories.max()


def test_a_wheel_outside_the_checkout_has_the_examples_and_runs_them(tmp_path):
    site = tmp_path / "site"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, ROOT]
    small = ["--set", "workload.requests=1", "--set", "policies={lru: {}}", "--set", "budget.experts=50%"]
    for arguments in (install, ["moesim", "examples", "d"], ["moesim", "run", "d/scenarios/demo.yaml", *small]):
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, env=environment, check=True)
    assert (site / "moesim" / "examples" / "checkpoints" / "bayes-token.safetensors").exists()
    assert (tmp_path / "results" / "demo" / "report.html").exists()
