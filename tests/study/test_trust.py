from moesim.scenario import load_scenario
from moesim.study.trust import trust


def said(**sections):
    return "\n".join(trust(load_scenario({"model": "mixtral-8x7b", **sections}).runs[0].spelled_out))


def test_a_gpu_says_which_figures_were_measured_and_which_were_assumed():
    assert "Measured: launch" in said(hardware="dgx-h100")
    assert "Assumed: efficiencies and launch" in said(hardware={"gpu": "rtx-3090"})


def test_a_changed_figure_is_not_credited_to_the_presets_source():
    text = said(hardware={"gpu": {"preset": "h100-sxm", "launch": "9 us"}, "pcie": {"bandwidth": "1 GB/s"}})
    assert "GPU h100-sxm. Set by the scenario: launch." in text
    assert "PCIe link. Its figures are the scenario's own." in text
    assert "Set by the scenario" not in said(hardware="dgx-a100")


def test_the_known_error_is_that_of_the_kind_of_scenario():
    one_card, node = said(hardware={"gpu": "rtx-4090"}), said(hardware="dgx-h100")
    assert "over PCIe" in one_card and "real servers" not in one_card
    assert "real servers" in node and "over PCIe" not in node and "DeepEP" not in node
    assert "over PCIe" in said(hardware="dgx-h100", budget={"experts": "10%"})
    assert "DeepEP's dispatch" in said(hardware={"preset": "dgx-h100", "nodes": 2})
    assert "DeepEP's dispatch" not in said(hardware={"gpu": "gb200", "gpus": 4, "nodes": 2})  # NVLink joins them


def test_a_server_outside_what_was_validated_says_so_with_the_error_of_the_nearest_rows():
    known = {"model": "deepseek-v3", "engine": "sglang", "parallel": {"attention": 8, "experts": 8}}
    inside, other_gpu = said(**known, hardware="dgx-h200"), said(**known, hardware={"preset": "hgx-h800", "nodes": 2})
    assert (
        "such real servers (deepseek_v3 on h200-sxm with sglang, tensor-parallel" in inside and "outside" not in inside
    )
    assert "no measured server has its GPU" in other_gpu and "similar real servers (deepseek_v3 on h" in other_gpu
    assert "no measured server has its model family" in said(hardware="dgx-h100")


def test_a_split_fleet_is_not_left_with_the_error_of_servers_that_are_not_split():
    fleet = {"model": "qwen3-30b-a3b", "hardware": "dgx-h100"}
    assert "all split fleets" in said(**fleet, servers=[{"role": role, "gpus": 4} for role in ("prefill", "decode")])
    assert "split" not in said(**fleet)


def test_given_costs_claim_no_error_and_credit_no_gpu():
    text = said(costs={"shared": "1 ms", "expert": "1 ms"}, hardware={"gpu": "rtx-4090"})
    assert "own `costs`" in text and "Known error" not in text and "GPU rtx-4090" not in text


def test_a_cost_beside_a_gpu_leaves_it_its_credit_and_its_error():
    text = said(costs={"forecast": "5 us"}, hardware={"gpu": "rtx-4090"})
    assert "own `costs` give forecast;" in text and "Known error" in text and "GPU rtx-4090" in text
