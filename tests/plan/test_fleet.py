"""`moesim plan` for a fleet, on a model of two layers."""

import json

import pytest

import moesim
from moesim.accuracy.validation.servers import Server, Servers
from moesim.plan.fleet import matching
from moesim.plan.fleet.bench import Figures
from moesim.plan.fleet.layouts import Design, Layout, Pool
from moesim.plan.fleet.question import Question
from moesim.plan.fleet.screening import Curve, Prefill
from moesim.plan.fleet.search import Search
from moesim.study.workers import Workers

SMALL = ("--model", "deepseek-v2-lite", "--set", "model.layers=2", "--gpu", "l40s", "--jobs", 1)
ASKED = (*SMALL, "--gpus", 2, "--prompt", 512, "--output", 8)
LOAD = {"prompt_tokens": 512, "output_tokens": 8, "concurrency": 1}


def search(model, gpus, **asked):
    return Search(Question(model, "h200-sxm", gpus, 4096, 512, **asked), Workers())


def test_the_winner_meets_the_limits_and_run_reproduces_it(cli, tmp_path):
    asked = (*ASKED, "--set", "model.draft_layers=1", "--ttft", "100ms", "--tpot", "8ms", "--out", tmp_path)
    found = json.loads(cli("plan", *asked, "--json").out)
    row = moesim.run(found["scenario"]).iloc[0]
    assert found["meets_limits"] and row["tpot_mean_ms"] <= 8 and row["ttft_p99_ms"] <= 100
    assert row["tokens_per_s"] / 2 == pytest.approx(found["tokens_per_gpu_s"]) and "would_not_start" not in row
    assert all("sglang.launch_server --model-path deepseek-ai/DeepSeek-V2-Lite" in each for each in found["commands"])
    assert len(found["commands"]) == len(found["servers"]) == len(list(tmp_path.glob("placement*.json")))
    assert (tmp_path / "pareto.png").exists()
    assert 'id="finding">The best fleet gives' in (page := (tmp_path / "report.html").read_text())
    assert 'id="figure-pareto" class="interactive"' in page and "sglang.launch_server" in page
    users, gpus = ([each[key] for each in found["front"]] for key in ("tokens_per_user_s", "tokens_per_gpu_s"))
    assert users == sorted(users, reverse=True) and gpus == sorted(gpus)
    assert "already holds a plan" in cli("plan", *asked).err


def test_when_nothing_meets_the_limits_it_gives_the_nearest_and_no_winner(cli, tmp_path):
    done = cli("plan", *ASKED, "--tpot", "1us", "--engine", "vllm", "--no-report", "--out", tmp_path)
    assert done.code == 2 and "No fleet meets the limits. The nearest is" in done.err and "(limit 1 " in done.err
    assert [path.name for path in tmp_path.glob("[a-z]*")] == ["search.csv"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "deepseek-v3", "--gpu", "l4", "--gpus", 4, "--prompt", 9, "--output", 9), "holds the model"),
        ((*SMALL, "--gpus", 2), "A fleet needs --prompt and --output, as in"),
        ((*ASKED, "--ram", "64 GB"), "does not take --ram"),
        ((*ASKED, "--acceptance", "150%"), "acceptance"),
        ((*ASKED, "--set", "engine.preset=vllm"), "Use --engine"),
        ((*ASKED, "--engine", "vlm"), "vllm or sglang"),
        ((*ASKED, "--tpot", "30"), "--tpot"),
        ((*ASKED, "--set", "parallel.attention=2"), "the plan chooses that"),
    ],
)
def test_a_question_that_has_no_answer_is_refused_at_once(cli, tmp_path, options, message):
    done = cli("plan", *options, "--out", tmp_path / "plan")
    assert done.code == 2 and message in done.err and not (tmp_path / "plan").exists()


def test_only_layouts_that_fit_and_would_start_are_tried():
    layouts = search("deepseek-v3", 24, engine="vllm").layouts
    assert {each.gpus for each in layouts} == {8, 16, 24}
    assert {each.redundant for each in layouts if each.units == 24} == {8}  # 264 slots
    assert all(each.groups == 1 for each in search("mixtral-8x7b", 8).layouts)  # SGLang has no others for it


def test_only_a_model_with_a_draft_layer_speculates():
    assert search("deepseek-v3", 8).screen.drafts() == [0, 1, 2, 3]
    never = search("deepseek-v3", 8, changes={"engine.acceptance": 0})
    assert search("kimi-k2", 16).screen.drafts() == never.screen.drafts() == [0]


def test_a_plan_drafts_at_the_acceptance_that_measured_rows_are_predicted_with():
    row = Server(model="deepseek-v3", gpu="h200-sxm", gpus=8, engine="sglang", drafts=2, **LOAD)
    validated = Servers().deployment(row)[0].speculation.accepted
    assert search("deepseek-v3", 8).bench.accepted(2) == pytest.approx(validated, abs=0.005)
    assert search("deepseek-v3", 8, changes={"engine.acceptance": 0.5}).bench.accepted(2) == 1.75


def test_a_large_fleet_is_copies_of_a_smaller_one():
    assert search("deepseek-v3", 1024).gpus == 64


def test_the_start_of_a_run_gives_about_the_figures_of_all_of_it():
    found = search("deepseek-v2-lite", 2, changes={"model.layers": 2})
    design = Design((Pool("both", 2, Layout(1, 1, 1), 16),), 32)
    whole, begun = (found.bench.serve(design, found.comparison.inputs, work) for work in (2e5, 4e4))
    assert whole.whole and not begun.whole
    assert (begun.tokens_per_s, begun.ttft_p99) == pytest.approx((whole.tokens_per_s, whole.ttft_p99), rel=0.25)


def test_rates_are_matched_as_by_hand():
    """A prefill GPU feeds 10 × 100 tokens a second, and a decode GPU makes 3,000: three to one."""
    one = Layout(1, 1, 1)
    prefill, decode = Prefill(one, 8, 12, 10, 0.5, 1), Curve(one, "decode", 99, {60: Figures(3000, 0.02)})
    [trial] = matching.split(Question("", "", 8, 1000, 101), prefill, decode, 8)
    assert [pool.count for pool in trial.design.pools] == [6, 2] and trial.figures.tokens_per_s == 6000
    assert trial.design.concurrency == 2 * 60 + 60 * 0.5
