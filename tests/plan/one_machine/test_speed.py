from dataclasses import replace

import pytest
from pytest import approx

from moesim.errors import InputError
from moesim.plan.one_machine.caches import lru_hit_rate, statistics_of
from moesim.plan.one_machine.flags import ALL, Flags
from moesim.plan.one_machine.gpu_names import find_gpu, find_gpus
from moesim.plan.one_machine.machine import Description
from moesim.plan.one_machine.model_file import load_file
from moesim.plan.one_machine.prediction import predict
from moesim.plan.one_machine.quants import read_quant
from moesim.plan.one_machine.speed import Run, work
from moesim.system.hardware import Host
from moesim.system.model import load_model
from moesim.system.ram import read_ram
from moesim.trace.curves import layer_lru
from moesim.trace.synth import synthesise

MIXTRAL = load_file("mixtral-8x7b", read_quant("Q8_0"))
EXPERT = 176_160_768 * 8.5 / 8
DESKTOP = Description(find_gpus("rtx-4090"), read_ram("64 GB DDR5-6000")).machine()


def test_a_token_reads_its_experts_from_ram_and_copies_nothing():
    done = work(MIXTRAL, DESKTOP, Flags(cpu_moe=10), Run(False, 1))
    assert (done.ram_read, done.copied_bytes, done.handoffs) == approx((10 * 2 * EXPERT / 96e9, 0, 10))


def test_experts_are_copied_for_each_micro_batch_of_32_tokens_or_more():
    short, one, four = (work(MIXTRAL, DESKTOP, Flags(cpu_moe=10), Run(True, tokens)) for tokens in (31, 512, 2048))
    assert short.copied_bytes == 0 < short.cpu_flops
    assert one.cpu_flops == 0 and one.copied_bytes == approx(10 * 8 * EXPERT, rel=0.15)
    assert four.copied_bytes == approx(4 * one.copied_bytes)


def test_a_prompt_follows_pcie_and_the_micro_batch_and_not_the_cpu():
    def rate(machine, ubatch=512):
        return predict(MIXTRAL, machine, Flags(ubatch=ubatch, cpu_moe=ALL), Run(True, 2048)).rate

    assert rate(replace(DESKTOP, cores=1, ram_peak=1e10)) == rate(DESKTOP)
    assert 2 * rate(replace(DESKTOP, link=3e9)) < rate(DESKTOP) < rate(DESKTOP, 2048) / 2


def test_a_second_gpu_does_not_speed_up_generation():
    two = replace(DESKTOP, gpus=DESKTOP.gpus * 2)
    alone, split = (
        predict(MIXTRAL, *each, Run(False, 8)).rate for each in ((DESKTOP, Flags()), (two, Flags(split=(1, 1))))
    )
    assert 0.97 * alone < split <= alone


def test_the_band_is_wider_when_the_ram_is_not_stated():
    speeds = [
        predict(MIXTRAL, Description(DESKTOP.gpus, read_ram(ram)).machine(), Flags(cpu_moe=ALL), Run(False, 8))
        for ram in ("DDR5-5600", "DDR5")
    ]
    assert speeds[0].rate == speeds[1].rate and speeds[1].low < speeds[0].low < speeds[0].rate < speeds[0].high


def test_the_closed_form_of_the_hit_rate_is_that_of_a_replayed_cache():
    model = load_model("olmoe-1b-7b")
    replayed = layer_lru(synthesise(model.layers, model.experts, model.top_k, 2, 0, 600, **model.router).ids, 64)
    assert [lru_hit_rate(statistics_of(model), share) for share in (0.25, 0.5)] == approx(replayed[[16, 32]], abs=0.04)


@pytest.mark.parametrize(
    ("text", "gib", "peak"),
    [
        ("64 GB DDR5-6000", 64, 96),
        ("2x16GB ddr4 3200 MHz", 32, 51.2),
        ("1 x 32 GB DDR5-4800", 32, 38.4),
        ("512 GB DDR5-4800, 8 channels", 512, 307.2),
        ("quad-channel DDR4-2400, 128GB", 128, 76.8),
        ("8x32GB DDR4-3200 RDIMM", 256, 204.8),
        ("256 GB (32GB x8) DDR4-3200", 256, 204.8),
        ("512 GB DDR5-4800 CL40-39-39", 512, 307.2),
        ("1 TB, 400 GB/s", 1024, 400),
    ],
)
def test_ram_reads_as_people_describe_it(text, gib, peak):
    assert read_ram(text)[:2] == approx((gib * 2**30, peak * 1e9))


@pytest.mark.parametrize("text", ["64", "lots", "0 GB", "64 GB DDR4-9000", "-64 GB"])
def test_other_text_is_not_taken_for_ram(text):
    with pytest.raises(InputError, match="Write it like"):
        read_ram(text)


def test_a_scenarios_host_may_be_its_modules():
    host = Host.model_validate("64 GB DDR5-6000")
    assert host.memory == 2**36 and 0.5 < host.bandwidth / 96e9 < 0.8


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx-4070-ti-super"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", "rtx-4060-laptop"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "rx-7900-xtx"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("Radeon 8060S Graphics", "strix-halo"),
        ("Apple M4 Pro", "m4-pro"),
        ("MacBook Pro M4", "m4"),
        ("M4Max 128GB", "m4-max-40-core"),
        ("Ryzen AI Max+ 395", "strix-halo"),
        ("AMD Ryzen 7 PRO 7840U w/ Radeon 780M Graphics", "radeon-780m"),
        ("RTX 3070 notebook", "rtx-3070-laptop"),
        ("4070 Ti S", "rtx-4070-ti-super"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("Tesla V100", "v100-pcie-16gb"),
    ],
)
def test_a_gpu_is_found_by_its_drivers_name(name, preset):
    assert find_gpu(name).name == preset


def test_a_variant_with_no_preset_is_not_taken_for_another():
    assert find_gpu("RTX 4060 Ti 8GB").memory == find_gpu("4060ti 8G").memory == 2**33
    for name in ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "Apple M1", "H100 NVL"):
        with pytest.raises(InputError, match="no GPU preset"):
            find_gpu(name)
    with pytest.raises(InputError, match="several GPUs"):
        find_gpu("RTX 3090 3060")


@pytest.mark.parametrize("text", ["2x3090 + 3060", "RTX 3090 x2 and RTX 3060, 12 GB", "rtx-3090,rtx-3090,rtx-3060"])
def test_no_gpu_of_a_list_is_lost(text):
    assert [gpu.name for gpu in find_gpus(text)] == ["rtx-3090", "rtx-3090", "rtx-3060"]


def test_a_macs_ram_sets_its_chip_and_what_metal_may_take():
    small, large = (
        Description(find_gpus(chip), read_ram(ram)).machine() for chip, ram in (("m1-max", "32G"), ("m4-max", "64G"))
    )
    assert small.gpus[0].usable < 2 / 3 and large.gpus[0].usable == 0.75 and large.ram_peak == 546e9


def test_a_servers_cpu_tells_the_channels_that_its_ram_leaves_out():
    assert Description([], read_ram("DDR4-3200"), cpu="EPYC 7532").machine().ram_peak == approx(204.8e9)
