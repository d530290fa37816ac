"""A scenario through the command line and the API, and the folder that it leaves."""

import errno
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import moesim
from moesim.engine import Fleet
from moesim.trace import save_trace
from moesim.trace.synth import statistics_of, synthesise

TWO = "policies: {lru: {}, belady: {cache: belady}}\nsweep: {budget.experts: [0, 2]}\n"
PLUGIN = '''
from moesim.policies import Cache

class Newest(Cache):
    """Evicts the most recently used."""
    name = "newest"
    skip: int = 0

    def victim(self, resident, protected):
        return [key for key in reversed(resident) if key not in protected][self.skip]
'''


def test_an_infeasible_point_is_a_row_and_the_others_run(cli, scenario, tmp_path):
    assert cli("run", scenario(TWO), "--out", tmp_path / "out", "--no-report", "--jobs", 1).code == 0
    table = pd.read_csv(tmp_path / "out" / "results.csv")
    assert table["status"].str.startswith("No slot").tolist() == [True, True, False, False]
    assert table["total_s"][2:].tolist() == pytest.approx([0.117, 0.087])
    assert table["bound"].tolist() == [False, True, False, True]


def test_a_scenario_where_nothing_can_run_is_bad_input(cli, scenario, tmp_path):
    outcome = cli("run", scenario(), "--set", "budget.experts=0", "--out", tmp_path / "out")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert not (tmp_path / "out").exists()


def test_earlier_results_are_kept_unless_forced(cli, scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ("run", scenario(), "--no-report")
    assert cli(*command).code == cli(*command).code == 0
    assert sorted(path.name for path in Path("results").iterdir()) == ["scenario", "scenario-2"]
    changed = (*command, "--set", "budget.experts=3", "--out", "results/scenario")
    assert "--force" in cli(*changed).err
    assert moesim.load_results("results/scenario")["hits"][0] == 0
    assert cli(*changed, "--force").code == 0
    assert moesim.load_results("results/scenario")["hits"][0] == 6
    assert len(list(Path("results/scenario/runs").iterdir())) == 1


def test_results_are_the_same_bytes_at_any_number_of_jobs(scenario, tmp_path):
    path = scenario(TWO + "seeds: 2\nworkload: {arrivals: 2/s, requests: 9}")
    for jobs in (1, 3):
        command = ["-m", "moesim", "run", path, "--jobs", jobs, "--out", tmp_path / str(jobs), "--no-report"]
        subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    assert (tmp_path / "1" / "results.csv").read_bytes() == (tmp_path / "3" / "results.csv").read_bytes()


def test_the_resolved_scenario_repeats_the_run_and_notices_a_changed_trace(scenario, tmp_path):
    path = scenario(TWO, "costs: {shared: 1 ms, expert: 2 ms}\nhardware:", "hardware:\n  gpu: rtx-4090")
    table = moesim.run(path, out=tmp_path / "out", report=False)
    pd.testing.assert_frame_equal(moesim.run(tmp_path / "out" / "scenario.resolved.yaml"), table)
    pd.testing.assert_frame_equal(moesim.load_results(tmp_path / "out"), table)
    np.save(tmp_path / "ids.npy", np.zeros((2, 1, 1), int))
    with pytest.raises(moesim.InputError, match="has changed"):
        moesim.run(tmp_path / "out" / "scenario.resolved.yaml")


def test_a_killed_sweep_resumes(scenario, tmp_path, monkeypatch):
    path, calls, simulate = scenario("sweep: {budget.experts: [1, 2, 3]}"), [], Fleet.run

    def dies_on_the_third(run):
        calls.append(run.job.system.budget.experts)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return simulate(run)

    monkeypatch.setattr(Fleet, "run", dies_on_the_third)
    with pytest.raises(KeyboardInterrupt):
        moesim.run(path, out=tmp_path / "out", report=False)
    assert not (tmp_path / "out" / "results.csv").exists()
    assert moesim.run(path, out=tmp_path / "out", report=False)["hits"].tolist() == [0, 0, 6]
    assert calls == [1, 2, 3, 3]


def test_a_full_disk_leaves_earlier_results_whole(cli, scenario, tmp_path, monkeypatch):
    before = moesim.run(scenario(), out=tmp_path / "out", report=False)

    def full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "write_bytes", full)
    outcome = cli("run", scenario(), "--set", "budget.experts=3", "--out", tmp_path / "out", "--force")
    assert (outcome.code, "No space left" in outcome.err) == (2, True)
    pd.testing.assert_frame_equal(moesim.load_results(tmp_path / "out"), before)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_plugin_adds_a_policy_with_options(scenario, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    path = scenario("policies: {mru: {cache: newest}, lru: {cache: {name: newest, skip: 1}}}")
    assert moesim.run(path, plugins=[plugin])["hits"].tolist() == [3, 0]


def test_two_versions_of_a_plugin_can_take_turns_in_one_process(scenario, tmp_path):
    (first := tmp_path / "first.py").write_text(PLUGIN)
    (second := tmp_path / "second.py").write_text(PLUGIN.replace("[self.skip]", "[1]"))
    path = scenario("policies: {mine: {cache: newest}}")
    assert [moesim.run(path, plugins=[each])["hits"].item() for each in (first, second, first)] == [3, 0, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[self.skip]", "[9]", r"mine\.py, line 10: IndexError"),
        ("[self.skip]", " and __import__('json').loads('{')", r"mine\.py, line 10: JSONDecodeError: Expecting"),
        ("    skip: int", "  skip: int", r"mine\.py, line 7: IndentationError"),
        ("[self.skip]", " and 99", "chose 99, which is protected or not resident"),
        ('"newest"', '"lru"', "already a cache policy named 'lru'"),
    ],
)
def test_a_fault_in_a_plugin_is_one_message(scenario, tmp_path, old, new, message):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN.replace(old, new))
    with pytest.raises(moesim.InputError, match=message):
        moesim.run(scenario("policies: {mru: {cache: newest}}"), plugins=[plugin])


def test_an_installed_package_adds_a_policy_through_its_entry_point(scenario, tmp_path, monkeypatch):
    (tmp_path / "their_policies.py").write_text(PLUGIN.replace("newest", "theirs"))
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[moesim.policies]\ntheirs = their_policies\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert moesim.run(scenario("policies: {mru: {cache: theirs}}"))["hits"][0] == 3


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"numpy", "matplotlib", "pandas"}),
        ("run scenario.yaml --no-report", {"torch", "matplotlib"}),
    ],
)
def test_a_command_imports_only_what_it_needs(scenario, arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "moesim", *arguments.split()]
    imports = subprocess.run(command, cwd=scenario().parent, capture_output=True, text=True, check=True).stderr
    assert not unwanted & {line.split("|")[-1].strip() for line in imports.splitlines()}


def test_synthetic_routing_differs_between_gpus_and_repeats_with_its_seed():
    def accesses(concurrency, seed):
        workload = {"concurrency": concurrency, "requests": 2, "prompt_tokens": 0, "output_tokens": 20}
        scenario = {"model": "olmoe-1b-7b", "hardware": {"gpu": "h100-sxm", "gpus": 2}, "workload": workload}
        [row] = moesim.run(scenario | {"seed": seed}).itertuples()
        assert row.synthetic
        return row.hits

    assert accesses(1, 0) == 2 * 20 * 16 * 8
    assert accesses(2, 0) > 1.3 * 20 * 16 * 8  # one stream on both GPUs would read only its own experts
    assert accesses(2, 0) == accesses(2, 0) != accesses(2, 1)


def test_a_plugin_that_no_label_uses_is_pointed_out(cli, scenario, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    assert "No label" in cli("run", scenario(), "--plugin", plugin, "--no-report", "--out", tmp_path / "out").out


def test_a_trace_is_fitted_once_for_all_seeds(tmp_path, monkeypatch):
    fitted = []
    monkeypatch.setattr("moesim.trace.fit.fit", lambda trace: fitted.append(trace) or statistics_of(None, 2, 4, 1))
    save_trace(synthesise(2, 4, 1, 3, 5, 41, seed=41), like := tmp_path / "like.safetensors")
    model = {"layers": 2, "experts": 4, "top_k": 1, "expert_size": "1 MB"}
    moesim.run({"model": model, "costs": {"shared": "1 ms"}, "trace": {"like": str(like)}, "seeds": 3})
    assert len(fitted) == 1
