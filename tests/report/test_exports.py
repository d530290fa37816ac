import json
from itertools import pairwise

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from simulating import BY_HAND

from moesim.engine.metrics.timeline import Span
from moesim.report.launch import expert_location
from moesim.report.perfetto import trace_events
from moesim.system.model import Model, load_model
from moesim.system.support import placement_refusal

TWO_GPUS = {"hardware": BY_HAND["hardware"] | {"gpus": 2}, "budget": {}, "workload": {"concurrency": 2}}


def test_a_timeline_has_each_copy_in_microseconds(compare):
    _, folder = compare({"lru": {}}, timeline=True)
    events = json.loads((folder / "timelines/run-001-lru.json").read_text())["traceEvents"]
    copies = [(event["ts"], event["dur"]) for event in events if event.get("cat") == "copies"]
    assert copies == [(1000 + 13000 * token, 10000) for token in range(36)]


def test_no_two_slices_overlap_on_a_thread():
    starts = np.random.default_rng(0).random(200)
    events = trace_events([Span(0, "copies", "copy", start, start + 0.02) for start in starts], "run", {0: "GPU"})[
        "traceEvents"
    ]
    slices = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    assert len(slices) == 200
    assert all(one[0] != after[0] or one[1] + one[2] <= after[1] + 1e-6 for one, after in pairwise(slices))


def test_a_placement_has_rows_for_dense_layers_and_an_expert_in_every_slot():
    model = Model(layers=1, experts=3, top_k=1, expert_size="1 MB", dense_layer_ids=[0])
    slots = np.array([[[-1, 2, -1], [1, -1, 0], [-1, -1, -1]]])
    assert expert_location(slots, model) == {"physical_to_logical_map": [[0, 1, 2, 0, 1, 2], [2, 2, 1, 0, 1, 2]]}


def test_an_exported_placement_reads_back_to_the_same_run(compare):
    sections = TWO_GPUS | {"model": BY_HAND["model"] | {"dense_layer_ids": [0]}}
    first, folder = compare({"turns": {"placement": "round-robin"}}, **sections)
    again, _ = compare({"file": {"placement": str(folder / "placements/run-001-turns.json")}}, **sections)
    assert again.records[0].arrays["placement"].tolist() == [[[0, 2], [1, 3]]]
    assert again.records[0].row["total_s"] == first.records[0].row["total_s"]


def launched(compare, model, pools=1, **sections):
    """The files for SGLang, and the text of its commands."""
    workload = {"concurrency": 2, "requests": 2, "prompt_tokens": 2, "output_tokens": 2}
    hardware = {"gpu": "b200-sxm", "nodes": 2, "gpus": 4, "network": "ib-400"}
    sections |= {"model": model, "trace": "synthetic", "hardware": hardware, "workload": workload, "budget": {}}
    _, folder = compare({"eplb": {"placement": {"name": "eplb", "redundant": 8}}}, **sections)
    assert len(list(folder.glob("placements/*.json"))) == pools
    return list(folder.glob("sglang/*.json")), (folder / "sglang/launch.txt").read_text()


def test_sglang_gets_a_placement_with_the_flags_that_fit_it(compare):
    [path], command = launched(compare, "deepseek-v2-lite", parallel={"attention": 4, "experts": 2})
    assert np.shape(json.loads(path.read_text())["physical_to_logical_map"]) == (27, 64 + 8)
    assert command.endswith(
        "--nnodes 2 --tp-size 8 --ep-size 4 --attn-dp-size 2 --ep-num-redundant-experts 8 "
        f"--init-expert-location {path.name}\n"
    )


def test_sglang_gets_no_placement_that_it_would_ignore(compare):
    files, text = launched(compare, "granite-3.1-1b-a400m")
    assert not files and text.startswith("# SGLang 1.0 takes no placement for granitemoe")


def test_a_models_family_decides_whether_sglang_takes_its_placement():
    taken = ["deepseek-v3", "kimi-k2", "qwen3-30b-a3b", "qwen3-next-80b-a3b"]
    assert not any(placement_refusal("sglang", load_model(name)) for name in taken)
    causes = {"mixtral-8x7b": "no map", "olmoe-1b-7b": "no map", "llama-4-scout": "no map", "gpt-oss-20b": "own order"}
    assert all(cause in placement_refusal("sglang", load_model(name)) for name, cause in causes.items())
    assert "model.family" in placement_refusal("sglang", Model(**BY_HAND["model"]))


def test_an_edited_copy_of_a_placement_outlives_the_stale_one(compare):
    _, folder = compare({"old": {}}, **TWO_GPUS)
    (folder / "placements/run-001-old-edited.json").write_text("mine")
    compare({"new": {}}, folder=folder, **TWO_GPUS)
    assert {path.name for path in (folder / "placements").iterdir()} == {"run-001-new.json", "run-001-old-edited.json"}


def test_file_names_are_safe_distinct_and_carry_the_marks(compare):
    policies = {"../x": {}, "..\\x": {}, "": {}, "y" * 300: {"placement": "oracle"}}
    _, folder = compare(policies, trace="synthetic", **TWO_GPUS)
    assert sorted(path.name for path in (folder / "placements").iterdir()) == [
        *("run-001-x-synthetic.json", "run-002-x-synthetic.json", "run-003-synthetic.json"),
        f"run-004-{'y' * 80}-bound-synthetic.json",
    ]


def test_prometheus_text_has_usage_balance_hits_and_histograms(compare, cli):
    label = 'a "b"\n\\'
    _, folder = compare({label: {}}, sweep={"budget.experts": [2, 4]})
    families = text_string_to_metric_families(cli("export", folder).out)
    samples = [sample for family in families for sample in family.samples]

    def values(name, slots="2", **labels):
        labels |= {"policy": label, "sweep_budget_experts": slots, "synthetic": "false"}
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]

    assert values("moesim_expert_tokens_total") == [12, 12, 12, 0]
    assert values("moesim_balance_loss") == [pytest.approx((3 * (1 / 3 - 1 / 4) ** 2 + (1 / 4) ** 2) / 4)]
    assert values("moesim_cache_hit_ratio") + values("moesim_cache_hit_ratio", "4") == [0, 1]
    assert [values("moesim_tpot_seconds_bucket", le=le) for le in ("0.01", "0.015", "+Inf")] == [[0], [36], [36]]
    assert values("moesim_tpot_seconds_bucket", "4", le="0.003") == [36]
    assert values("moesim_tpot_seconds_sum") == [pytest.approx(36 * 0.013)]


def test_export_does_not_overwrite_without_force(compare, cli, tmp_path):
    _, folder = compare({"lru": {}})
    (file := tmp_path / "metrics.prom").write_text("mine")
    assert (cli("export", folder, "-o", file).code, file.read_text()) == (2, "mine")
    assert cli("export", folder, "-o", file, "--force").code == 0
    assert "moesim_run_ok" in file.read_text()


@pytest.mark.parametrize("command", ["plot", "export"])
def test_a_folder_without_results_is_refused(cli, tmp_path, command):
    outcome = cli(command, tmp_path)
    assert outcome.code == 2
    assert "has no results.json" in outcome.err


SPLIT = {
    "servers": [
        {"role": "prefill", "count": 2, "gpus": 2, "parallel": {"pipeline": 2}, "policy": {"placement": "contiguous"}},
        {"role": "decode", "gpus": 4, "max_batch": 64, "parallel": {"dispatch": "per-expert"}},
    ],
    "speculation": {"drafts": 2, "accepted": 2},
}


def test_each_pool_of_a_fleet_gets_its_own_placement_and_commands(compare):
    files, text = launched(compare, {"preset": "deepseek-v2-lite", "layers": 2}, pools=2, **SPLIT)
    tables = {path.name: json.loads(path.read_text())["physical_to_logical_map"] for path in sorted(files)}
    assert [np.shape(each) for each in tables.values()] == [(3, 64), (3, 72)]
    prefill, decode = (line for line in text.splitlines() if line[:1].isalpha())
    assert "--disaggregation-mode prefill" in prefill and "--pp-size 2 --nnodes 1 --tp-size 1 " in prefill
    assert decode.startswith("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=192 ") and decode.endswith([*tables][1])
    assert all(flag in decode for flag in ("--max-running-requests 256", "low_latency", "num-draft-tokens 3"))
    prefill, decode = (
        line for line in (files[0].parent / "../vllm/launch.txt").read_text().splitlines() if line[:1].isalpha()
    )
    assert "--pipeline-parallel-size 2" in prefill and "kv_producer" in prefill and "eplb" not in prefill
    assert "--data-parallel-size 4 --enable-expert-parallel --all2all-backend deepep_low_latency" in decode
    assert """--enable-eplb --eplb-config '{"num_redundant_experts":8}' --max-num-seqs 64""" in decode


@pytest.mark.parametrize("draft_layers", [0, 1])
def test_a_model_with_no_draft_layers_is_given_a_head_to_speculate_with(compare, draft_layers):
    model = {"preset": "deepseek-v2-lite", "layers": 2, "draft_layers": draft_layers}
    files, sglang = launched(compare, model, speculation=SPLIT["speculation"])
    vllm = (files[0].parent / "../vllm/launch.txt").read_text()
    assert ("EAGLE3 --speculative-draft-model-path DRAFT" in sglang) == (not draft_layers)
    assert ('"method":"mtp"' if draft_layers else '"method":"eagle3","model":"DRAFT"') in vllm


def test_a_layout_that_would_not_start_gets_its_cause_and_no_command(compare):
    _, text = launched(compare, {"preset": "deepseek-v2-lite", "layers": 2, "heads": 6}, parallel={"attention": 4})
    assert text.startswith("# SGLang would not start this: 6 attention heads") and "launch_server" not in text


def test_a_pipelines_placement_reads_back(compare):
    sections = {"model": {"preset": "deepseek-v2-lite", "layers": 4}, "trace": "synthetic", "budget": {}}
    sections |= {"hardware": {"gpu": "l40s", "gpus": 4}, "parallel": {"pipeline": 2}, "workload": {"requests": 1}}
    first, folder = compare({"eplb": {"placement": {"name": "eplb", "redundant": 2}}}, **sections)
    again, _ = compare({"file": {"placement": str(next(folder.glob("placements/*.json")))}}, **sections)
    assert np.array_equal(*(each.records[0].arrays["placement"] for each in (first, again)))
