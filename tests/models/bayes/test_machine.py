import json

import numpy as np
import pytest
import torch
import yaml
from tiny_models import WORDS, save_tiny

from moesim import load_results
from moesim.models.bayes.adapted import load_adapted
from moesim.models.bayes.checkpoint import load_checkpoint
from moesim.models.bayes.machine import Machine, smooth_away
from moesim.policies.routing.nearby import Nearby, prefer
from moesim.trace import load_trace

LINK = {"bandwidth": "1 GB/s", "latency": "0 us"}
NEARBY = {"cache": "layer-lru", "routing": {"name": "nearby", "bonus": 0.5}}
SHAPE = {"layers": 2, "experts": 4, "top_k": 2, "hidden": 16, "expert_params": 512}
CACHE = {"hardware": {"pcie": LINK}, "budget": {"experts": "50%"}}
NODES = {"hardware": {"nodes": 2, "network": LINK}}


def scenario(folder, policy=NEARBY, **sections):
    written = {"model": SHAPE, "costs": {"shared": "1 ms", "expert": "1 ms"}, "policies": {"ours": policy}}
    (path := folder / "machine.yaml").write_text(yaml.safe_dump(written | sections))
    return path


@pytest.fixture
def tune(cli, configs, trained, tmp_path):
    def run(machine, *options, out="run"):
        changes = (f"init={trained['token']}", f"machine.scenario={machine}", "train.steps=20")
        settings = [word for change in changes for word in ("--set", change)]
        return cli("train", configs / "token.yaml", "--device", "cpu", "--out", tmp_path / out, *settings, *options)

    return run


@pytest.mark.parametrize("system", [CACHE, NODES], ids=["a cache", "two nodes"])
def test_the_machine_keeps_routers_to_the_experts_at_hand(tune, tmp_path, system):
    away = []
    for weight in (0, 3):
        assert tune(scenario(tmp_path, **system), "--set", f"machine.weight={weight}", out=str(weight)).code == 0
        away.append(json.loads((tmp_path / str(weight) / "metrics.json").read_text())["test"]["not_at_hand"])
    assert away[1] < 0.9 * away[0]
    assert str(tmp_path).encode() not in (tmp_path / "3" / "checkpoint.safetensors").read_bytes()


@pytest.mark.parametrize("to", ["weight", "logit"])
def test_the_smooth_count_tends_to_the_policys_own(monkeypatch, to):
    monkeypatch.setattr("moesim.models.bayes.machine.SOFTNESS", 1e-9)
    rng, policy = np.random.default_rng(0), Nearby(to=to)
    shares, at_hand, ids = rng.random((200, 6)), rng.random((200, 6)) < 0.4, np.zeros((200, 3), np.int64)
    for values, held, chosen in zip(policy.values(shares), at_hand, ids, strict=True):
        prefer(values, held, policy.boost(3), chosen)
    away = np.take_along_axis(~at_hand, ids, 1).sum(1)
    assert set(away) == {0, 1, 2, 3}
    assert smooth_away(policy, torch.tensor(shares), at_hand, 3).numpy() == pytest.approx(away)


def test_a_run_that_stops_for_time_ends_where_an_unbroken_one_does_but_not_on_another_machine(tune, tmp_path):
    machine = scenario(tmp_path, **CACHE)
    assert "The time is up" in tune(machine, "--minutes", 0).out
    assert "another machine" in tune(scenario(tmp_path, **NODES)).err
    assert tune(scenario(tmp_path, **CACHE)).code == tune(machine, out="whole").code == 0
    assert len({(tmp_path / out / "checkpoint.safetensors").read_bytes() for out in ("run", "whole")}) == 1


@torch.no_grad()
def test_training_meets_the_misses_that_the_simulator_counts(cli, trained, tmp_path):
    (tmp_path / "p.txt").write_text("expert\n")
    trace = tmp_path / "t.safetensors"
    assert cli("capture", trained["token"], "--prompts", tmp_path / "p.txt", "--new-tokens", 60, "-o", trace).code == 0
    policy = NEARBY | {"routing": {"name": "nearby", "bonus": 0.2}}
    system = {"trace": str(trace), "budget": {"experts": "75%"}, "workload": {"prefilled": True}, "profile": "0%"}
    path = scenario(tmp_path, policy, **CACHE | system)
    assert cli("quality", path, "--model", trained["token"], "--out", tmp_path / "out", "--no-report").code == 0
    model, tokens = load_checkpoint(trained["token"]).model, torch.tensor(load_trace(trace).token_ids)[None].long()
    with Machine.of(path).beside(model, tokens.shape[1]) as served:
        model(tokens)
    # The simulator leaves out the prompt, so its caches fill later.
    assert sum(served.away).item() == pytest.approx(load_results(tmp_path / "out").misses[0], rel=0.15)


@pytest.mark.parametrize(
    ("policy", "sections", "message"),
    [
        ({"cache": "layer-lru"}, CACHE, "routing: nearby"),
        (NEARBY | {"cache": "lru"}, CACHE, "cache: layer-lru"),
        (NEARBY, {}, "nothing to learn"),
        (NEARBY, CACHE | {"budget": {"experts": "25%"}}, "fewer slots"),
        (NEARBY, CACHE | {"model": SHAPE | {"experts": 8}}, "(2, 8, 2)"),
    ],
)
def test_a_machine_that_training_cannot_follow_is_refused(tune, tmp_path, policy, sections, message):
    assert message in tune(scenario(tmp_path, policy, **sections)).err


def test_an_adapter_changes_only_routers_and_capture_and_quality_load_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = save_tiny("granitemoe", tmp_path / "base")
    shape = {"experts": base.config.num_local_experts, "top_k": base.config.num_experts_per_tok}
    system = CACHE | {"model": SHAPE | shape | {"layers": base.config.num_hidden_layers}, "budget": {"experts": "75%"}}
    (tmp_path / "words.txt").write_text("\n".join([" ".join(WORDS[5:25])] * 30))
    model = {"kind": "adapter", "base": "base", "context": 8}
    config = {"model": model, "machine": {"scenario": scenario(tmp_path, **system).name}, "train": {"steps": 3}}
    (tmp_path / "adapter.yaml").write_text(yaml.safe_dump(config))
    assert cli("train", "adapter.yaml", "--data", "words.txt", "--device", "cpu").code == 0
    adapter = "runs/adapter/checkpoint.safetensors"
    tuned = load_adapted(adapter).model.state_dict()
    changed = [name for name, value in base.state_dict().items() if not torch.equal(value, tuned[name])]
    assert changed == [name for name in tuned if "router" in name]
    options = ("--requests", 4, "--new-tokens", 4, "--batch-size", 4, "-o", "t.safetensors")
    assert cli("capture", adapter, "--prompts", "words.txt", *options).code == 0
    assert cli("quality", scenario(tmp_path, **system, trace="t.safetensors"), "--no-report").code == 0
