import subprocess

import numpy as np
import pytest
from ggufs import write_model
from pytest import approx

from moesim.plan.one_machine.flags import ALL, Flags, overridden
from moesim.plan.one_machine.memory import LEAN_FROM, memory
from moesim.plan.one_machine.model_file import load_file
from moesim.plan.one_machine.quants import read_quant

MIB = 2**20


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holes")
    return lambda name: load_file(str(write_model(folder / f"{name}.gguf", name)))


# llama.cpp's own breakdown of these files in MiB, with a backend that stood in for the GPUs: b9222, and f5e6915c2.
@pytest.mark.parametrize(
    ("name", "flags", "build", "reported"),
    [
        ("qwen3-30b-a3b", Flags(), 9222, [17902, 339]),
        ("qwen3-30b-a3b", Flags(cpu_moe=20), 9222, [11422, 6819]),
        ("qwen3-30b-a3b", Flags(cpu_moe=20, split=(1, 1)), 9222, [2703, 8898, 6819]),
        ("gpt-oss-20b", Flags(65536, 2048, "f16", ALL, 12, (1,)), 9222, [9563, 6300]),
        ("gpt-oss-20b", Flags(65536, 512, "q8_0", ALL, 12, (1,)), LEAN_FROM, [7480, 5812]),
        ("mixtral-8x7b", Flags(32768, 1024, "f16", ALL, 12, (16, 9)), LEAN_FROM, [11918, 9831, 9332]),
        ("deepseek-v2-lite", Flags(8192, 2048, "f16", ALL, 12, (1,)), LEAN_FROM, [6181, 3575]),
        ("qwen3.5-35b-a3b", Flags(32768, 512, "f16", ALL, 0, (1, 1)), LEAN_FROM, [10465, 10014, 683]),
    ],
)
def test_each_device_holds_what_llama_cpp_reports(file, name, flags, build, reported):
    assert memory(file(name), flags, build).total / MIB == approx(reported, rel=0.02)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "deepseek-v2-lite", "qwen3.5-35b-a3b"])
def test_weights_and_context_are_those_of_the_installed_llama_cpp(llama_cpp, file, name):
    options = ["-m", file(name).path, "-fitp", "on", "-dev", "none", "-c", "20000", "-np", "1", "-fa", "on"]
    printed = subprocess.run([llama_cpp / "llama-fit-params", *options], capture_output=True, text=True, check=True)
    held = memory(file(name), Flags(20_000, split=()))
    ours = np.concatenate([held.shared + held.experts, held.context]) / MIB
    assert ours == approx([float(each) for each in printed.stdout.split()[1:3]], abs=2)


def test_leading_dense_layers_count_toward_n_cpu_moe(file):
    deepseek = file("deepseek-v2-lite")
    assert Flags(cpu_moe=3).in_ram(deepseek).tolist() == [0, 1, 1] + [0] * 24


def test_the_embedding_stays_in_ram_and_a_tied_one_is_in_both_places(tmp_path):
    table = 512 * 256 * 34 / 32
    apart, tied = (load_file(str(write_model(tmp_path / f"{tie}.gguf", tied=tie))) for tie in (False, True))
    assert memory(apart, Flags()).shared[-1] == table
    assert memory(tied, Flags()).shared == approx(memory(apart, Flags()).shared, rel=0.01)


def test_a_recent_build_keeps_no_logits_for_the_whole_micro_batch(file):
    early, recent = (memory(file("gpt-oss-20b"), Flags(ubatch=2048), build).compute[0] for build in (0, LEAN_FROM))
    assert early > 2048 * 201_088 * 4 > 3 * recent


def test_a_tensor_follows_the_first_override_that_matches(file):
    shares = overridden(
        file("mixtral-8x7b"), r"blk\.[01]\.=CUDA0;blk\.(0|2|3)\.ffn_(up|down)_exps=CPU,blk\.3\..*exps=CPU"
    )
    assert shares[:5] == approx([0, 0, 2 / 3, 1, 0])


@pytest.mark.parametrize(
    ("name", "quant", "gib"),  # as llama-bench gives the published files
    [("qwen3-30b-a3b", "Q4_K_M", 17.28), ("qwen3-30b-a3b", "Q2_K", 10.48), ("gpt-oss-120b", "MXFP4", 59.02)],
)
def test_a_name_gives_the_size_of_the_real_file(name, quant, gib):
    assert load_file(name, read_quant(quant)).size / 2**30 == approx(gib, rel=0.005)
