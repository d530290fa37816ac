import json
import runpy
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml
from pytest import approx

from moesim.accuracy.validation import fit_files, validate
from moesim.errors import InputError

MARKDOWN = r"""ggml_cuda_init: found 1 CUDA devices:
  Device 0: NVIDIA GeForce RTX 3060, compute capability 8.6, VMM: yes
| model                          |       size |     params | backend    | ngl | ot         |            test |   t/s |
| ------------------------------ | ---------: | ---------: | ---------- | --: | ---------- | --------------: | ----: |
| qwen3moe 30B.A3B Q4_K - Medium |  17.28 GiB |    30.53 B | CUDA       |  99 | blk\.(1?[0-9]|2[0-3])\..*exps=CPU | pp512 | 400.00 ± 1.00 |
| qwen3moe 30B.A3B Q4_K - Medium |  17.28 GiB |    30.53 B | CUDA       |  99 | blk\.(1?[0-9]|2[0-3])\..*exps=CPU | tg128 @ d4096 | 30.00 ± 0.10 |

build: 0123abc (10000)
"""  # noqa: E501
RUN = {"build_number": 10000, "gpu_info": "NVIDIA GeForce RTX 3060", "backends": "CUDA", "n_cpu_moe": 24}
RUN |= {
    "model_type": "qwen3moe 30B.A3B Q4_K - Medium",
    "model_size": round(17.28 * 2**30),
    "model_n_params": 30532122624,
}
RUNS = [
    RUN | {"n_prompt": 512, "n_gen": 0, "n_depth": 0, "avg_ts": 400.0},
    RUN | {"n_prompt": 0, "n_gen": 128, "n_depth": 4096, "avg_ts": 30.0},
]
CSV = pd.DataFrame(RUNS).to_csv(index=False)
ROW = {"rig": "Mine", "gpu": "rtx-3060", "model": "qwen3-30b-a3b", "quant": "Q4_K_M", "file_gib": 17.28}
PREDICTED = "predicted_tokens_per_s"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else pd.DataFrame(content).to_csv(index=False))
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        MARKDOWN,
        "```\r\n" + MARKDOWN.replace("]|2", r"]\|2").replace("\n", "\r\n") + "```",
        CSV,
        "\n".join([*CSV.splitlines()[:2], *CSV.splitlines()[::2]]),  # two runs, appended
        json.dumps(RUNS),
        "load_backend: loaded CUDA\n" + json.dumps(RUNS, indent=2)[:-1] + ', {\n    "build_num',  # interrupted
        "\n".join(map(json.dumps, RUNS)),
    ],
)
def test_every_form_of_llama_bench_reads_as_the_same_rows(saved, text):
    tests = [{"test": "pp", "tokens": 512, "depth": 0}, {"test": "tg", "tokens": 128, "depth": 4096}]
    expected = validate(saved([ROW | {"n_cpu_moe": 24.0} | each for each in tests])).table[PREDICTED]
    table = validate(saved(text, "bench.txt")).table
    assert table[PREDICTED].tolist() == approx(expected.tolist()) and table["measured_tokens_per_s"].tolist() == [
        400,
        30,
    ]


@pytest.mark.parametrize(
    ("text", "message", "mend"),
    [
        (MARKDOWN.split("\n", 2)[2], "--set gpu=NAME", {"gpu": "rtx-3060"}),
        (MARKDOWN.replace("qwen3moe", "newmoe"), "--set model=FILE", {"model": "qwen3-30b-a3b"}),
        (MARKDOWN.replace("qwen3moe 30B.A3B", "qwen3 32B"), "is a dense model", {"model": "qwen3-30b-a3b"}),
    ],
)
def test_what_the_output_leaves_out_is_asked_for(saved, text, message, mend):
    with pytest.raises(InputError, match=message):
        validate(saved(text, "bench.md"))
    assert validate(saved(text, "bench.md"), overrides=mend).table[PREDICTED].notna().all()


def test_a_run_that_is_not_modelled_gets_its_reason(saved):
    table = validate(saved(json.dumps([RUNS[0], RUNS[1] | {"no_kv_offload": True}]), "bench.json")).table
    assert table["reason"].tolist() == ["", "It ran with --no-kv-offload, which moesim does not model."]


def test_a_row_that_states_little_or_states_it_loosely_still_gets_an_answer(saved):
    loose = {"quant": "APEX", "ram": "Corsair DDR4-3600 CL18 (XMP)", "pcie": "4.0 x16 (riser)", "kv_type": "turbo3"}
    rows = [ROW | loose | {"n_cpu_moe": "all"}, ROW | {"quant": "", "file_gib": ""}, ROW | {"gpu": "none", "gpus": 0}]
    rows += [
        ROW | {"quant": "BF16", "file_gib": 11},
        ROW | {"model": "gpt-oss-120b", "quant": "MXFP4", "file_gib": 63.4},
    ]
    table = validate(saved([each | {"test": "tg", "measured_tokens_per_s": ""} for each in rows])).table
    assert table[PREDICTED].between(table["low_tokens_per_s"], table["high_tokens_per_s"], "neither").all()


@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        ({"override_tensor": '-ot "blk.[[:digit:]]+.ffn=cpu"'}, {"n_cpu_moe": "all"}),
        ({"override_tensor": r"blk\.4.\.=CUDA0 exps=CPU"}, {"n_cpu_moe": 40}),
        ({"quant": "Q8", "file_gib": ""}, {"quant": "Q8_0", "file_gib": ""}),
        ({"backend": "CPU"}, {"gpu": "none", "ram": "DDR4"}),
        ({"ram": "DDR5 6000 Kingston"}, {"ram": "DDR5-6000"}),
        ({"n_cpu_moe": ""}, {"n_cpu_moe": 20}),  # of 48, for 17.3 GiB in the 10.6 that the card has to spare
    ],
)
def test_a_loose_row_is_predicted_as_the_plain_one(saved, loose, plain):
    rows = [ROW | {"test": "tg", "n_cpu_moe": 1} | each for each in (loose, plain)]
    first, second = validate(saved(rows)).table[PREDICTED]
    assert first == approx(second)


def test_a_row_that_cannot_be_read_is_refused_alone(saved):
    odd = [{"cores": "8P+16E"}, {"n_cpu_moe": "some"}, {"quant": "APEX", "file_gib": ""}, {"override_tensor": ".*=CPU"}]
    *reasons, last = validate(saved([ROW | {"test": "tg"} | each for each in (*odd, {})])).table["reason"]
    causes = ("cores", "n_cpu_moe", "file_gib", "attention")
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True)) and not last


def test_two_rows_fit_a_machine_and_narrow_its_bands(cli, saved, tmp_path):
    """The machine's RAM and slot are far slower than usual, and its rows do not say so."""
    rows = [ROW | {"n_cpu_moe": layers, "test": test} for layers in (32, 20, 48) for test in ("pp", "tg")]
    slow = validate(saved([each | {"ram": "DDR4-2133", "pcie": "3.0x8"} for each in rows])).table[PREDICTED]
    rows = [each | {"measured_tokens_per_s": rate} for each, rate in zip(rows, slow, strict=True)]
    assert cli("fit", saved(rows[:2]), "-o", tmp_path / "rig.yaml").code == 0
    before, after = (validate(saved(rows[2:]), presets) for presets in (None, tmp_path / "rig.yaml"))
    assert before.errors().min() > 15 and after.errors().abs().max() < 7
    widths = [each.table["high_tokens_per_s"] / each.table["low_tokens_per_s"] for each in (before, after)]
    assert (widths[1] < widths[0] ** 0.5).all()
    asked = ("--model", "qwen3-30b-a3b", "--quant", "Q4_K_M", "--ubatch", 512, "--json")
    fitted = json.loads(cli("plan", *asked, "--presets", tmp_path / "rig.yaml", "--rig", "mine").out)
    true = json.loads(cli("plan", *asked, "--gpu", "rtx-3060", "--ram", "DDR4-2133").out)
    assert fitted["tokens_per_s"] == approx(true["tokens_per_s"], rel=0.07)


def test_a_later_fit_adds_to_a_rigs_runs_and_counts_none_twice(saved):
    [first] = fit_files([saved(json.dumps(RUNS[:1]), "first.json")])
    [second] = fit_files([saved(json.dumps(RUNS), "both.json")], saved(yaml.safe_dump(first.presets), "rig.yaml"))
    assert [each["test"] for each in second.presets["rigs"]["rtx-3060"]["runs"]] == ["pp", "tg"]


@pytest.mark.parametrize("form", ["md", "csv", "json"])
def test_the_output_of_the_installed_llama_bench_is_read(llama_cpp, tiny_gguf, saved, form):
    options = ["-m", tiny_gguf, "-p", "16", "-n", "4", "-r", "1", "-t", "1", "-dev", "none", "-o", form]
    printed = subprocess.run([llama_cpp / "llama-bench", *options], capture_output=True, text=True, check=True).stdout
    [fit] = fit_files([saved(printed, f"bench.{form}")], given={"model": tiny_gguf} if form == "md" else {})
    assert fit.validation.table["test"].tolist() == ["pp", "tg"] and fit.validation.errors().abs().max() < 5


@pytest.mark.parametrize("script", ["llama_cpp", "llama_cpp_engine"])
def test_the_scripts_that_fit_the_presets_give_an_error_for_each_test(saved, monkeypatch, capsys, script):
    machines = [{"rig": gpu, "gpu": gpu, "backend": "CUDA"} for gpu in ("rtx-3090", "rtx-4090")]
    runs = [{"test": test, "depth": depth} for test in ("pp", "tg") for depth in (0, 4096)]
    rows = pd.DataFrame([ROW | machine | run for machine in machines for run in runs])
    path = saved(rows.assign(measured_tokens_per_s=validate(saved(rows)).table[PREDICTED].to_numpy()))
    monkeypatch.setattr("sys.argv", [script, str(path)])
    runpy.run_path(Path(__file__).parents[3] / "benchmarks" / f"{script}.py", run_name="__main__")
    assert {"pp", "tg", "median"} <= set(capsys.readouterr().out.split())


def test_every_public_run_gets_an_answer(shared_data):
    validation = validate(shared_data / "measured" / "llama_cpp.csv")
    assert validation.errors().notna().all() and (validation.bands()["median"] < [20, 10]).all()


RESULT = {
    "model_id": "openai/gpt-oss-20b",
    "request_rate": "inf",
    "max_concurrency": 4,
    "duration": 20.0,
    "completed": 40,
}
RESULT |= {"total_input_tokens": 4000, "total_output_tokens": 4040, "mean_ttft_ms": 500.0, "mean_tpot_ms": 5.0}
PRINTED = """============ Serving Benchmark Result ============
Successful requests:                     40
Request rate configured (RPS):           2.00
Benchmark duration (s):                  20.00
Total input tokens:                      4000
Total generated tokens:                  4040
---------------Time to First Token----------------
Mean TTFT (ms):                          500.00
Mean TPOT (ms):                          5.00
==================================================
"""


@pytest.mark.parametrize(("text", "concurrency"), [(json.dumps(RESULT), 4), (PRINTED, 2)])
def test_a_result_of_vllm_bench_is_a_servers_row(saved, text, concurrency):
    """At 2 a second, requests that take 0.5 s and 100 tokens of 5 ms are two at a time."""
    with pytest.raises(InputError, match="--set gpu="):
        validate(saved(text, "result.json"))
    server = {"model": "gpt-oss-20b", "gpu": "h100-sxm", "gpus": 1}
    [row] = validate(saved(text, "result.json"), overrides=server).table.to_dict("records")
    assert (row["prompt_tokens"], row["output_tokens"], row["concurrency"], row["measured_ms"]) == (
        100,
        101,
        concurrency,
        5,
    )
    assert row["predicted_ms"] > 0


DRAFTED = "Acceptance length:    {}\nPer-position acceptance (%):\n" + "".join(
    f"  Position {n}:  50.00\n" for n in range(3)
)


@pytest.mark.parametrize("printed", [False, True])
def test_a_result_of_vllm_bench_is_predicted_with_its_own_drafts(saved, printed):
    def predicted(accepted):
        stated = {"spec_decode_acceptance_length": accepted, "spec_decode_per_position_acceptance_rates": [0.5] * 3}
        text = (
            PRINTED.replace("Mean TPOT", DRAFTED.format(accepted) + "Mean TPOT")
            if printed
            else json.dumps(RESULT | stated)
        )
        server = {"model": "gpt-oss-20b", "gpu": "h100-sxm", "gpus": 1}
        [row] = validate(saved(text, "result.json"), overrides=server).table.to_dict("records")
        assert row["drafts"] == 3
        return row["predicted_ms"]

    assert predicted(1.5) == approx(2 * predicted(3.0), rel=0.2)
