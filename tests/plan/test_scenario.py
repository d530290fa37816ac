from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from simulating import BY_HAND, random_ids

import moesim
from moesim.engine.outcome import COLUMNS
from moesim.errors import OnlyDrops
from moesim.plan.scenario import planning, search, space
from moesim.plan.scenario.space import MEMORY, Deployment, Space
from moesim.policies.registry import DEFAULTS, find, names
from moesim.scenario import load_scenario
from moesim.study.record import Record

POLICIES = {name: {"cache": name} for name in ("none", "lru", "layer-lru", "lfu", "static")}
SWEEP = {"budget.experts": [3, 6, 9, 12], "hardware.pcie.latency": ["2 ms", "0 ms"]}


@pytest.fixture
def plan(cli, tmp_path, monkeypatch):
    """Plan over eight requests of two layers of eight experts, and return the outcome and the folder."""
    # Other tests register policies of their own, which the search would take for plugins.
    built_in = {kind: [name for name in names(kind) if "moesim." in find(kind, name).__module__] for kind in DEFAULTS}
    monkeypatch.setattr("moesim.plan.scenario.space.names", built_in.get)
    ids = random_ids(np.random.default_rng(0), 8 * 30, 2, 8, 2, skew=1.5)
    np.save(tmp_path / "ids.npy", ids.reshape(8, 30, 2, 2))
    model = {"layers": 2, "experts": 8, "top_k": 2, "expert_size": "100 MB"}
    scenario = BY_HAND | {"model": model, "trace": "ids.npy", "profile": "50%"}

    def run(*options, **sections):
        (tmp_path / "s.yaml").write_text(yaml.safe_dump(scenario | sections, sort_keys=False))
        return cli("plan", tmp_path / "s.yaml", "--out", tmp_path / "out", "--jobs", 1, *options), tmp_path / "out"

    return run


@pytest.mark.parametrize("exhaustive", [0, 64], ids=["by descent", "by trying all"])
@pytest.mark.parametrize("limit", [("--memory", "950 MB"), ("--slo", "50 ms")])
def test_it_finds_the_optimum_of_an_exhaustive_search(plan, tmp_path, monkeypatch, exhaustive, limit):
    monkeypatch.setattr(search, "EXHAUSTIVE", exhaustive)
    outcome, folder = plan(*limit, "--listed", "--no-report", policies=POLICIES, sweep=SWEEP)
    assert outcome.code == 0, outcome.err
    every = moesim.run(tmp_path / "s.yaml", {"tuning": True})
    if limit[0] == "--memory":
        best = every[every.peak_gpu_bytes <= 950e6].sort_values(["tpot_p99_ms", "peak_gpu_bytes"]).iloc[0]
    else:
        best = every[every.tpot_p99_ms <= 50].sort_values(["peak_gpu_bytes", "tpot_p99_ms"]).iloc[0]
    found = pd.read_csv(folder / "search.csv").iloc[0]
    assert (found.tpot_p99_ms, found.peak_gpu_bytes) == pytest.approx((best.tpot_p99_ms, best.peak_gpu_bytes))


def test_tuning_sees_nothing_of_the_other_requests(plan, tmp_path):
    before = pd.read_csv(plan("--listed", "--no-report", policies=POLICIES)[1] / "search.csv")
    ids = np.load(tmp_path / "ids.npy")
    ids[4:] = 7 - ids[4:]
    np.save(tmp_path / "ids.npy", ids)
    after = pd.read_csv(plan("--listed", "--no-report", "--force", policies=POLICIES)[1] / "search.csv")
    pd.testing.assert_frame_equal(before, after)


def test_the_winner_is_a_scenario_that_repeats_the_confirmed_figures(plan):
    outcome, folder = plan("--memory", "1 GB")
    assert outcome.code == 0, outcome.err
    [winner] = moesim.run(folder / "winner.yaml").itertuples()
    baseline, *finalists = moesim.load_results(folder).itertuples()
    assert winner.tpot_p99_ms == finalists[0].tpot_p99_ms <= baseline.tpot_p99_ms + 1e-9  # it moves by whole copies
    assert winner.tpot_mean_ms == finalists[0].tpot_mean_ms < baseline.tpot_mean_ms
    assert winner.peak_gpu_bytes <= 1e9 and not winner.bound and not winner.lossy
    assert (folder / "pareto.png").exists()
    page = (folder / "report.html").read_text()
    assert "this has the lowest p99 time per output token (TPOT) within 1 GB" in page
    assert 'id="figure-pareto" class="interactive"' in page
    moesim.plot(folder)
    assert (folder / "report.html").read_text() == page


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (("--slo", "1 ms"), "p99 TPOT is 10 ms, and the limit is 1 ms"),
        (("--memory", "50 MB"), "GPU memory is 100 MB, and the limit is 50 MB"),
    ],
)
def test_limits_that_nothing_meets_give_the_nearest_miss(plan, limits, message):
    outcome, _ = plan(*limits, "--listed", sweep={"budget.experts": [1, 16]})
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_memory_limit_counts_the_runtime(plan):
    sections = {"costs": None, "hardware": {"gpu": "rtx-4090"}, "engine": {"preset": "vllm", "reserve": "1 GB"}}
    model = {"layers": 2, "experts": 8, "top_k": 2, "expert_size": "100 MB", "hidden": 64, "shared_size": "0 B"}
    outcome, folder = plan("--memory", "1.55 GB", "--listed", "--no-report", budget={}, model=model, **sections)
    assert outcome.code == 0, outcome.err
    assert moesim.run(folder / "winner.yaml").peak_gpu_bytes[0] == pytest.approx(500e6, abs=1e6)
    assert "1.5 GB of GPU memory" in outcome.out


def test_the_least_memory_is_explained_by_what_less_would_give(plan):
    outcome, _ = plan("--slo", "11 ms", "--listed", "--no-report", sweep={"budget.experts": [1, 16]})
    assert "in 100 MB of GPU memory, and misses the limit." in outcome.out and "trust: " in outcome.out


def test_a_budget_that_nothing_fits_is_not_dropped(plan):
    outcome, _ = plan("--listed", "--set", "budget.gpu=1 MB")
    assert outcome.code == 2 and "No deployment can run" in outcome.err


def test_a_winner_that_misses_on_the_other_requests_is_no_winner(plan, tmp_path):
    """The profile's tokens all hit. The others' all miss, and take 2 × (1 + 10 + 10 + 2) ms."""
    assert plan("--listed", "--no-report")[0].code == 0
    ids = np.zeros((8, 200, 2, 2), int) + np.arange(2)
    ids[4:] += 2 * (np.arange(200) % 4)[:, None, None]
    np.save(tmp_path / "ids.npy", ids)
    outcome, folder = plan("--slo", "11 ms", "--listed", "--no-report", "--force", budget={"experts": 4})
    assert outcome.code == 2 and "p99 TPOT is 46 ms, and the limit is 11 ms" in outcome.err
    assert not outcome.out.strip() and not (folder / "winner.yaml").exists()


def test_skipping_lost_experts_does_not_win_as_if_it_were_free(plan):
    hardware = BY_HAND["hardware"] | {"gpus": 2}
    policies = {"reload": {}, "skip": {"set": {"faults.0.recovery": "skip"}}}
    sections = {"hardware": hardware, "budget": {}, "faults": [{"at": "5 ms", "gpu": 1}], "policies": policies}
    outcome, folder = plan("--listed", "--no-report", **sections)
    assert outcome.code == 0, outcome.err
    assert moesim.run(folder / "winner.yaml").skipped[0] == 0


def test_a_fall_in_accuracy_counts_against_the_limit():
    quality = pytest.importorskip("moesim.quality.scoring")
    exact = np.zeros((100, 4))
    exact[:80, quality.CORRECT] = 1
    marks = exact * (np.arange(100) >= 8)[:, None]
    figures = quality.quality_figures(marks, exact, np.arange(100) % 10)
    row = dict.fromkeys(COLUMNS, 1) | {"status": "ok", "skipped": 0}
    row |= {name: value for name, value in figures.items() if "perplexity" not in name}
    trial = planning._trial(Deployment.of({}), [Record(row, {}, {})], 0)
    assert trial.quality_loss == pytest.approx(8 / 80) and not search.Goal(quality_loss=0.09).meets(trial)


def test_the_search_follows_a_better_policy_down_to_less_memory(monkeypatch):
    """All tie when everything fits. Below that, `lfu` meets the limit with 3 slots, and `lru` with 9."""
    monkeypatch.setattr(search, "EXHAUSTIVE", 0)

    def trial(deployment):
        slots = deployment.settings[MEMORY] or 10
        least = 3 if deployment.settings.get("cache") == "lfu" else 9
        return search.Trial(deployment, tpot_p99=1 if slots == 10 else 2 if slots >= least else 4, memory=slots)

    both = Space([Deployment.of({}), Deployment.of({"cache": "lfu"})], {MEMORY: [None, *range(1, 10)]}, [])
    assert search.Search(both, search.Goal(tpot_p99=3), lambda each: list(map(trial, each))).run().memory == 3


def test_it_finds_the_replicas_that_keep_every_token_in_its_node(plan):
    network = {"bandwidth": "0.1 GB/s", "latency": "0 us"}
    model = {"layers": 2, "experts": 12, "top_k": 2, "expert_size": "100 MB", "activation_size": "1 MB"}
    sections = {"hardware": {"nodes": 2, "network": network}, "workload": {"concurrency": 2}, "budget": {}}
    outcome, folder = plan("--no-report", model=model, **sections)
    assert "redundant=12" in pd.read_csv(folder / "search.csv").deployment.str.cat(), outcome.err
    assert moesim.run(folder / "winner.yaml").internode_bytes[0] == 0


def test_a_quality_limit_with_no_model_is_refused_before_the_search(plan):
    pytest.importorskip("torch")
    outcome, folder = plan("--quality-loss", "1%")
    assert outcome.code == 2 and "Add --model" in outcome.err and not folder.exists()


@pytest.mark.parametrize("quantises", [True, False])
def test_a_quality_limit_lets_in_what_the_real_model_can_run(plan, monkeypatch, quantises):
    pytest.importorskip("torch")
    monkeypatch.setattr("moesim.plan.scenario.space.names", lambda kind: [DEFAULTS[kind]])
    monkeypatch.setattr(space, "_LOSSY", space._LOSSY[3:5])  # the largest budget, and the copies
    measure = planning.Planner._with_quality

    def refusing(self, deployments, tuning):
        if any(each.settings.get("miss") for each in deployments):
            raise OnlyDrops("no copies")
        return measure(self, deployments, tuning)

    if not quantises:
        monkeypatch.setattr(planning.Planner, "_with_quality", refusing)
    root = Path(__file__).parents[2]
    sections = {
        "trace": str(root / "traces" / "bayes-token.safetensors"),
        "model": None,
        "profile": None,
        "costs": {"shared": "1 us", "expert": "1 us"},
        "budget": {"experts": "25%"},
        "workload": {"requests": 2},
    }
    model = root / "checkpoints" / "bayes-token.safetensors"
    outcome, _ = plan("--quality-loss", "5%", "--model", model, "--no-report", **sections)
    assert outcome.code == 0, outcome.err
    assert "perplexity" in outcome.out and ("low-precision" in outcome.out) == quantises


def test_the_least_lossy_changes_tried_over_nodes_keep_to_their_budget():
    scenario = {
        "trace": str(Path(__file__).parents[2] / "traces" / "bayes-token.safetensors"),
        "costs": {"shared": "1 us", "expert": "1 us"},
        "hardware": {"nodes": 2, "gpus": 1, "network": "ib-400", "pcie": "pcie4-x16"},
        "budget": {"experts": "15%"},
        "workload": {"requests": 8},
    }
    changes = space.space_of(load_scenario(scenario), listed_only=False, splits_memory=False).lossy
    budgeted = {str(each["routing"]["budget"]): each for each in changes if "budget" in each.get("routing", {})}
    table = moesim.run(scenario | {"policies": budgeted})
    assert len(table) > 1 and table.weight_changed.max() > 0
    assert (table.weight_changed <= 1.5 * table.policy.astype(float)).all()
