import itertools
import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from simulating import figures, tokens

from moesim.accuracy.validation import published, validate
from moesim.accuracy.validation.collectives import Collective, Collectives
from moesim.accuracy.validation.kernels import Kernel, Kernels
from moesim.accuracy.validation.servers import Server, Servers
from moesim.engine import simulate
from moesim.scenario import load_scenario
from moesim.system.spec import presets

SERVER = {"model": "olmoe-1b-7b", "gpu": "h100-sxm", "gpus": 2, "engine": "vllm"}
LOAD = {"prompt_tokens": 512, "output_tokens": 256, "concurrency": 8}


@pytest.mark.parametrize(
    ("collective", "size", "us"),
    [
        ("all_gather", 4_000_000, 5 + 3 + 3000 + 20),
        ("all_reduce", 4_000_000, 5 + 6 + 6000 + 20),
        ("alltoall", 4_000_000, 5 + 3 + 3000 + 20),
        ("reduce_scatter", 4000, 5 + 3 + 2 * 3),  # short, so at half the rate
    ],
)
def test_a_collective_takes_its_closed_form(collective, size, us):
    link = {"bandwidth": "1 GB/s", "latency": "5 us", "hop": "1 us", "handshake": "20 us"}
    row = Collective(gpu="h100-sxm", gpus=4, collective=collective, bytes=size)
    assert Collectives({"links": {"nvlink4": link}}).seconds(row) == approx(us * 1e-6)


def test_gpus_that_share_pcie_crowd_each_other():
    link = {"latency": "0 us", "hop": "0 us", "handshake": "0 us", "peer_share": 0.8, "crowding": 1}
    row = Collective(gpu="rtx-4090", gpus=4, collective="all_gather", bytes=40 * 10**9)
    assert Collectives({"links": {"pcie4-x16": link}}).seconds(row) == approx(30 / (25 * 0.8 / 2))


def test_a_kernel_row_is_what_a_run_spends_on_that_layer():
    model = {"layers": 1, "experts": 4, "top_k": 2, "hidden": 2048, "expert_params": 3 * 2048 * 768}
    sections = {"model": model, "hardware": {"gpu": "h100-sxm"}, "costs": None, "budget": {}, "engine": "ideal"}
    run = figures([tokens([0, 1]), tokens([2, 3])], workload={"concurrency": 2}, **sections)
    row = Kernel(gpu="h100-sxm", weights="bf16", hidden=2048, expert_width=768, experts=4, top_k=2, tokens=2)
    assert Kernels().seconds(row) == approx(run["t_router_s"] + run["t_dispatch_s"] + run["t_expert_s"])


@pytest.mark.parametrize("attention", ["tensor", "data"])
@pytest.mark.parametrize(("prompt", "concurrency"), [(512, 12), (4000, 3)])
def test_a_servers_row_is_what_a_run_of_the_whole_benchmark_gives(attention, prompt, concurrency):
    lengths = {"prompt_tokens": {"min": prompt // 2, "max": prompt}, "output_tokens": {"min": 32, "max": 64}}
    written = {
        "model": "olmoe-1b-7b",
        "hardware": {"gpu": "h100-sxm", "gpus": 2},
        "parallel": {"attention": 2 if attention == "tensor" else 1, "experts": 2},
        "workload": {"concurrency": concurrency, "requests": 10 * concurrency, "max_batch_tokens": 2048} | lengths,
        "trace": {"requests": 64, "prompt_tokens": 64, "decode_tokens": 64},
    }
    comparison = load_scenario(written)
    run = simulate(comparison.inputs.job(comparison.runs[0].scenario, "lru", 0)).figures
    load = {"prompt_tokens": prompt, "output_tokens": 64, "shortest": 0.5, "concurrency": concurrency}
    row = Server(**SERVER, **load, attention_parallel=attention, max_batch_tokens=2048, average="median")
    assert 1e3 * Servers().seconds(row) == approx(run["tpot_mean_ms"], rel=0.08)
    assert Servers().predictions(row, ["ttft_ms"])["predicted_ttft_ms"] == approx(run["ttft_p50_ms"], rel=0.2)


@pytest.mark.parametrize(("prompt", "concurrency"), [(256, 8), (16_000, 32)], ids=["decode-bound", "prefill-bound"])
def test_a_split_fleets_row_is_what_a_run_of_all_its_layers_and_steps_gives(prompt, concurrency):
    lengths = {"prompt_tokens": {"min": prompt // 2, "max": prompt}, "output_tokens": {"min": 512, "max": 1024}}
    written = {
        "model": "olmoe-1b-7b",
        "hardware": {"gpu": "h100-sxm", "gpus": 5},
        "servers": [{"role": "prefill", "gpus": 1}, {"role": "decode", "gpus": 4, "parallel": {"dispatch": "deepep"}}],
        "parallel": {"fp8_dispatch": False},
        "speculation": {"drafts": 2, "accepted": 2.2},
        "workload": {"concurrency": concurrency, "requests": 6 * concurrency} | lengths,
        "trace": {"requests": 64, "prompt_tokens": 64, "decode_tokens": 64},
    }
    comparison = load_scenario(written)
    run = simulate(comparison.inputs.job(comparison.runs[0].scenario, "lru", 0)).figures
    load = {"prompt_tokens": prompt, "output_tokens": 1024, "shortest": 0.5, "concurrency": concurrency}
    fleet = {"gpus": 4, "attention_parallel": "data", "experts_parallel": "expert", "prefill_gpus": 1}
    row = Server(**SERVER | fleet, **load, drafts=2, accepted=2.2, average="median")
    predicted = Servers().predictions(row, Servers.also)
    assert predicted["predicted_ms"] == approx(run["tpot_mean_ms"], rel=0.08)
    assert predicted["predicted_ttft_ms"] == approx(run["ttft_p50_ms"], rel=0.25)
    tokens = 6 * concurrency * 0.75 * (prompt + 1024)
    assert predicted["predicted_tokens_per_gpu_s"] == approx(tokens / run["total_s"] / 5, rel=0.15)


def test_a_mean_ttft_counts_the_opening_burst_and_a_median_does_not():
    load = SERVER | LOAD | {"prompt_tokens": 4096, "concurrency": 64, "measured_ttft_ms": 1}
    table = Servers().predict(pd.DataFrame([load, load | {"average": "median"}, load | {"servers": 1}]))
    mean, median, of_a_fleet = table["predicted_ttft_ms"]
    assert mean > 1.3 * median and median == of_a_fleet


def test_each_column_of_a_server_changes_the_answer_or_gives_a_reason():
    faster = [{"weights": "FP8"}, {"weights": "nvfp4"}, {"kv_cache": "fp8"}, {"shortest": 0.5}, {"servers": 2}]
    faster += [{"speculation": "mtp"}, {"prefill_servers": 1}, {"max_batch": 2}]
    slower, refused = [{"date": "2025-06-01"}, {"drafts": 3, "accepted": 1}], [{"weights": "fp7"}, {"date": "May"}]
    same = [{}, {"weights": "bf16"}, {"speculation": "None"}, {"date": "2030-01-01"}]
    load = LOAD | {"prompt_tokens": 4096}
    table = Servers().predict(pd.DataFrame([SERVER | load | each for each in (*same, *faster, *slower, *refused)]))
    times = table["predicted_ms"]
    assert times[:4].nunique() == 1 and (times[4:12] < times[0]).all() and (times[12:14] > times[0]).all()
    assert times[14:].isna().all() and all(map(str.__contains__, table["reason"][14:], ("'fp8'", "date")))


@pytest.mark.parametrize("cell", ["N/A", "-", "0.0", "FALSE"])
def test_a_cell_that_names_no_method_does_not_turn_speculation_on(cell):
    assert Servers().deployment(Server(**SERVER, **LOAD, speculation=cell))[0].speculation is None


def test_a_model_is_found_beside_its_table_and_ignored_columns_are_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(presets("models")["olmoe-1b-7b"]["config"]))
    rows = [
        SERVER | LOAD | {"model": model, "stages": 2, "measured_ttft_ms": 9} for model in ("config.json", "olmoe-1b-7b")
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    validation = validate(tmp_path / "rows.csv")
    assert validation.table["predicted_ttft_ms"].nunique(dropna=False) == 1 and (validation.table["reason"] == "").all()
    assert validation.ignored == ("stages",) and str(tmp_path) not in validation.table.to_csv()


OLDER = ("t4", "rtx-3060", "rtx-3090", "a100-sxm")


def test_every_engine_stays_near_the_ideal_on_every_gpu_that_serves():
    gpus = [name for name, gpu in presets("gpus").items() if "fp8_flops" in gpu or name in OLDER]
    pairs = itertools.product(gpus, presets("engines"))
    table = pd.DataFrame([SERVER | LOAD | {"gpu": gpu, "engine": engine, "prompt_tokens": 16} for gpu, engine in pairs])
    times = Servers().predict(table).pivot(index="gpu", columns="engine", values="predicted_ms")
    ratios = times.drop(columns="ideal").div(times["ideal"], axis=0)
    assert ((ratios > 0.7) & (ratios < 4)).all(axis=None)  # tuned kernels may outrun those that were measured


def test_a_server_too_small_for_its_model_gets_a_reason_and_no_number():
    [row] = Servers().predict(pd.DataFrame([SERVER | LOAD | {"model": "deepseek-v3"}])).itertuples()
    assert np.isnan(row.predicted_ms) and "do not fit in 2 × h100-sxm" in row.reason


def test_a_server_past_one_node_pays_for_the_network_unless_a_rack_joins_it():
    rows = [SERVER | LOAD | {"gpu": gpu, "gpus": 16} for gpu in ("b200-sxm", "gb200")]
    over_the_network, in_a_rack = Servers().predict(pd.DataFrame(rows))["predicted_ms"]
    assert over_the_network > 1.2 * in_a_rack


def test_a_row_that_set_a_constant_is_not_shown_as_a_prediction(monkeypatch):
    sweep = published.sweeps()[1]
    monkeypatch.setattr(published, "sweeps", lambda: [sweep | {"rows": sweep["rows"][:2]}])
    assert validate().compared()["setting"].tolist() == ["RTX 3060, LRU"]


def test_each_published_sweep_has_a_source_and_fits_one_row_at_most():
    for sweep in published.sweeps():
        fitted = [row for row in sweep["rows"] if row.get("fitted")]
        assert sweep["source"] and len(fitted) == (sweep["family"] == "offload")
        for row in fitted:
            assert published.run(sweep, row) == approx(published.measured(row), rel=0.03)


def test_deepep_is_predicted_without_fitting():
    deepep = published.sweeps()[0]
    assert max(abs(published.run(deepep, row) / published.measured(row) - 1) for row in deepep["rows"][:8]) < 0.12


@pytest.mark.parametrize(("name", "median"), [("moe_kernels", 5), ("collectives", 10), ("serving", 6)])
def test_the_presets_still_match_the_measurements_that_they_were_fitted_to(shared_data, name, median):
    errors = validate(shared_data / "measured" / f"{name}.csv").errors()
    assert errors.notna().all() and errors.abs().median() < median
