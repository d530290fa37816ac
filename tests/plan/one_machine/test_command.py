import json
import shlex
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from moesim.plan.one_machine import this_machine
from moesim.plan.one_machine.choice import MARGIN, Settings, choose
from moesim.plan.one_machine.gpu_names import find_gpu
from moesim.plan.one_machine.machine import Description
from moesim.plan.one_machine.model_file import load_file
from moesim.plan.one_machine.quants import read_quant
from moesim.system.ram import Ram

QWEN = ("--model", "qwen3-30b-a3b", "--quant", "Q4_K_M")
MIXTRAL = ("--model", "mixtral-8x7b", "--bits", 8, "--gpu", "rtx-4090", "--context", 1024, "--ubatch", 512)


@pytest.fixture
def plan(cli):
    def run(*options):
        outcome = cli("plan", *options, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    return run


def test_a_model_that_fits_keeps_only_its_embedding_in_ram(plan, cli):
    found = plan(*QWEN, "--gpu", "rtx-4090", "--ram", "8 GB DDR5-6000")
    assert found["fits"] and "--n-cpu-moe 0 " in found["command"] and found["ram_bytes"] < 3e8 and not found["caches"]
    assert found["low_tokens_per_s"] < found["tokens_per_s"] < found["high_tokens_per_s"]
    assert found["full_tokens_per_s"] < found["tokens_per_s"] < found["full_prompt_tokens_per_s"]
    printed = cli("plan", *QWEN, "--gpu", "rtx-4090").out
    assert found["command"] in printed.splitlines() and "estimate" in printed


@pytest.mark.parametrize(("options", "layers"), [(("--memory", "21 GB"), 12), (("--set", "budget.gpu=21 GB"), 13)])
def test_the_gpu_takes_the_last_layers_that_it_has_room_for(plan, options, layers):
    """At 8 bits, 1.47 GB are shared and a layer's experts are 1.409 GB. The KV cache and buffer take 0.8 GB."""
    found = plan(*MIXTRAL, *options)
    assert found["n_cpu_moe"] == 32 - layers and found["ram_bytes"] == approx((32 - layers) * 1.409e9, rel=0.01)


def test_a_build_is_given_as_llama_cpp_names_it(plan, cli):
    options = (*QWEN, "--gpu", "rtx-4060", "--ram", "64 GB")
    assert plan(*options, "--build", "b9600") == plan(*options, "--build", 9600) != plan(*options)
    assert "such as b9600" in cli("plan", *options, "--build", "0278d8362").err


def test_a_model_too_large_for_ram_pages_and_has_no_speed(plan, cli):
    options = (*QWEN, "--gpu", "rtx-4060", "--ram", "12 GB DDR4-3200")
    found = plan(*options)
    assert not found["fits"] and found["tokens_per_s"] is None and "page from disk" in cli("plan", *options).out
    assert any("GiB, at some loss" in each["change"] for each in found["upgrades"])


def test_offloaded_experts_get_their_bottleneck_upgrades_and_caches(plan):
    found = plan(*QWEN, "--gpu", "rtx-4060", "--ram", "64 GB DDR4-3200", "--ubatch", 512)
    gains = {each["change"]: each["tokens_per_s"] / found["tokens_per_s"] for each in found["upgrades"]}
    assert found["bottleneck"] == {"generation": "cpu", "prompt": "link"}
    assert gains["50% more bandwidth of RAM"] > 1.15 and gains["twice the PCIe bandwidth"] == 1
    assert max(each["tokens_per_s"] for each in found["caches"]) > found["tokens_per_s"]
    assert "moe-cache" not in found["command"]


def test_two_gpus_are_both_filled(plan):
    found = plan("--model", "gpt-oss-120b", "--quant", "MXFP4", "--gpu", "rtx-3090", "--gpu", "rtx-3060")
    for gpu in found["memory"][:2]:
        assert 0 <= gpu["room"] - sum(gpu[part] for part in ("shared", "experts", "context", "compute")) < 2e9
    assert sum(map(int, shlex.split(found["command"].split("--tensor-split")[1])[0].split(","))) == 37


def test_an_integrated_gpu_and_its_cpu_share_one_memory(plan):
    assert [plan(*QWEN, "--gpu", "m4-pro", "--ram", ram)["fits"] for ram in ("16 GB", "48 GB")] == [False, True]


def test_a_whole_layer_in_ram_is_counted_in_a_file_with_a_draft_layer():
    file = replace(FILES[0], drafts=1)
    setup = choose(file, Description([find_gpu("rtx-3090")]).machine(), Settings())
    assert replace(setup, flags=replace(setup.flags, gpu_layers=file.layers + 1)).whole_layers_in_ram == 1


FILES = [load_file(name, read_quant("Q4_K_M")) for name in ("deepseek-v2-lite", "gpt-oss-120b", "qwen3.5-35b-a3b")]


@given(st.sampled_from(FILES), st.lists(st.floats(1, 40), min_size=1, max_size=3), st.integers(1, 2**18))
def test_a_command_never_overfills_a_card(file, gib, context):
    gpus = [find_gpu("rtx-3090").model_copy(update={"memory": int(each * 2**30)}) for each in gib]
    setup = choose(file, Description(gpus, Ram()).machine(), Settings(context))
    assert all(used <= max(gpu.memory - MARGIN, 0) for used, gpu in zip(setup.used[:-1], gpus, strict=False))
    assert setup.used.sum() > file.size


@pytest.mark.parametrize("gpu", ["rx-7900-gre", "m4-pro", "rtx-4060"])
def test_a_gpu_that_is_set_brings_its_own_backend_and_slot(plan, gpu):
    assert plan(*QWEN, "--gpu", "rtx-3060", "--set", f"hardware.gpu={gpu}") == plan(*QWEN, "--gpu", gpu)


def test_cards_of_two_makers_run_under_vulkan(cli):
    assert "with vulkan" in cli("plan", *QWEN, "--gpu", "rtx-4060", "--gpu", "rx-7900-xtx").out


def test_a_scenarios_keys_change_the_machine(plan):
    slow, usual = plan(*MIXTRAL, "--set", "hardware.host=desktop-ddr4", "--set", "model.kv_bits=8"), plan(*MIXTRAL)
    assert slow["tokens_per_s"] < 0.8 * usual["tokens_per_s"] and "kv_bits" in slow["notes"][-1]


@pytest.mark.parametrize(
    ("printed", "names", "free"),
    [
        ({"nvidia-smi": "NVIDIA GeForce RTX 3060, 12288, 12000, 4, 16\nNVIDIA GeForce RTX 4090, 24564, 20000, 4, 16"},
         ["rtx-4090", "rtx-3060"], 20000),
        ({"llama-server": "Available devices:\n  Vulkan0: Intel(R) UHD Graphics 770 (16000 MiB, 9000 MiB free)\n"
          "  Vulkan1: AMD Radeon RX 7900 GRE (16368 MiB, 15000 MiB free)\n  BLAS: MKL (0 MiB, 0 MiB free)"},
         ["rx-7900-gre"], 15000),
    ],
)  # fmt: skip
def test_with_no_hardware_named_it_looks_at_this_machine(plan, monkeypatch, printed, names, free):
    monkeypatch.setattr(this_machine, "_output", lambda program, *_: printed.get(program, ""))
    *gpus, ram = plan(*QWEN)["memory"]
    assert (
        [each["device"] for each in gpus] == names and gpus[0]["room"] == approx(free * 2**20 - MARGIN) and ram["room"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--quant", "Q4_KM"), "Did you mean 'Q4_K_M'"),
        (("--gpu", "rtx-409"), "Did you mean 'rtx-4090'"),
        (("--ram", "64"), "--ram: '64' does not describe RAM"),
        (("--pcie", "fast"), "such as 4.0x16"),
        (("--bits", 4), "not both"),
        (("--listed",), "which is for a scenario"),
        (("--set", "model.bits=4"), "not both"),
        (("--rig", "mine"), "Add --presets"),
        (("--set", "hardware.hots=x"), "Did you mean 'host'"),
    ],
)
def test_a_bad_option_names_its_mend(cli, options, message):
    outcome = cli("plan", *QWEN, "--gpu", "rtx-4090", *options)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(
    "gpus", [("--gpu", "none"), ("--gpu", "l4", "--gpu", "t4", "--kv-type", "q8_0", "--ubatch", 64)]
)
def test_the_command_starts_a_real_server(plan, llama_cpp, tiny_gguf, gpus):
    command = shlex.split(plan("--model", tiny_gguf, "--context", 512, *gpus)["command"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    asked = {"prompt": "hello", "n_predict": 4, "ignore_eos": True, "grammar": "root ::= [a-z]+"}
    request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(asked).encode())
    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        reply, deadline = None, time.monotonic() + 60
        while not reply and server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            with suppress(OSError), build_opener(ProxyHandler({})).open(request, timeout=30) as response:
                reply = json.load(response)
        server.kill()
    assert reply["tokens_predicted"] == 4
