import codecs
import json
import random

import jsonschema
import numpy as np
import pytest
import yaml

import moesim
from moesim.errors import InputError
from moesim.scenario import load_scenario
from moesim.scenario.document import parse_document, read_document
from moesim.scenario.schema import json_schema
from moesim.trace import Provenance, Trace


def test_scalars_follow_yaml_1_2():
    values = parse_document("[1e9, 1e-6, no, off, 010, 1:30, 2024-01-02, true, ~, '5']", "").value
    assert values == [1e9, 1e-6, "no", "off", 10, "1:30", "2024-01-02", True, None, "5"]


def test_labels_stay_as_they_were_typed(scenario):
    path = scenario("policies: {no: {}, off: {}, 1.10: {}, null: {}, true: }")
    assert [run.label for run in load_scenario(path).runs] == ["no", "off", "1.10", "null", "true"]


def test_anchors_and_merges_share_choices(scenario):
    runs = load_scenario(scenario("policies:\n  a: &a {cache: lfu}\n  b: {<<: *a, prefetch: oracle}")).runs
    assert [runs[1].scenario.policies["b"].choices[kind].name for kind in ("cache", "prefetch")] == ["lfu", "oracle"]


def test_the_first_of_two_merged_mappings_wins_though_both_have_one_ancestor():
    text = "base: &base {x: 1}\na: &a {<<: *base}\nb: &b {<<: *base, x: 2}\nc: {<<: [*a, *b]}"
    assert parse_document(text, "").value["c"] == {"x": 1}


@pytest.mark.parametrize(
    ("more", "old", "new", "message"),
    [
        ("budget: {experts: 3}", "", "", "line 7: 'budget' is already on line 6"),
        ("workload:\n  concurency: 2", "", "", "line 8: workload.concurency: .* Did you mean 'concurrency'"),
        ("", "bandwidth", "bandwith", "line 5: hardware.pcie.bandwith: .* Did you mean 'bandwidth'"),
        ("", "trace:", "trase:", "line 2: trase: .* Did you mean 'trace'"),
        ("", "model:", "modle:", "line 1: modle: .* Did you mean 'model'"),
        ("", "10 GB/s", "10", "line 5: hardware.pcie.bandwidth: '10' has no unit"),
        ("", "10 GB/s", "0 GB/s", "line 5: .* more than zero"),
        ("", "1 ms", "-1 ms", "line 3: costs.shared: .* not negative"),
        ("", "1 ms", ".nan", "line 3: costs.shared: 'nan' is not a quantity"),
        ("", "experts: 2", "experts: 0.5", "line 6: budget.experts: .*'50%'"),
        ("", "experts: 2", "experts: " + "9" * 22, "line 6: .* not a number of slots"),
        ("", "experts: 2", "experts: 150%", "line 6: .* more than all"),
        ("", "{bandwidth: 10 GB/s}", "pcie4x16", "line 5: .* Did you mean 'pcie4-x16'"),
        ("", "  pcie", "\tpcie", "line 5: this is not YAML"),
        ("", "ids.npy", "absent.npy", "no file .*absent.npy"),
        ("", "layers: 1", "layers: 2", "ids.npy does not fit the model: it has layers = 1"),
        ("", "experts: 4", "experts: 2", "token 2, layer 0"),
        ("policies:\n  a: {cache: lur}", "", "", "line 8: policies.a.cache: .* Did you mean 'lru'"),
        ("policies:\n  a: {cache: {name: lfu, halflife: 2}}", "", "", "line 8: .* Did you mean 'half_life'"),
        ("policies:\n  a: {prefetch: next-gate}", "", "", "policies.a: .*'next_gate.1'.*moesim capture"),
        ("policies:\n  a: {cache: static}", "", "", "policies.a: .* Add `profile"),
        ("policies:\n  a: {cache: os.system}", "", "", "no cache policy"),
        ("profile: ids.npy", "", "", "would learn the future"),
        ("sweep:\n  budget.expert: [1]", "", "", "line 8: budget.expert: .* Did you mean 'experts'"),
        ("sweep:\n  budget.experts: 1", "", "", "line 8: .* a list"),
        ("title: !!python/object/apply:os.getcwd []", "", "", "line 7: .* plain values only"),
        ("---\ntitle: x", "", "", "line 8: this is in a second document"),
        ("", "  pcie:", "  gpus: 1025\n  pcie:", "limit of 1,024"),
        ("sweep: {" + ", ".join(f"k{n}: [1, 2, 3, 4]" for n in range(30)) + "}", "", "", "the limit is 10,000"),
        ("seeds: 1000000000", "", "", "10,000"),
        ("title: " + "[" * 40 + "]" * 40, "", "", "limit of 32 levels"),
        ("#" * 1_000_000, "", "", "limit of 1,000,000 bytes"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "",
            "",
            "aliases",
        ),
        ("title: [" + "1," * 400_000 + "]", "", "", "limit of 100,000 values"),
        ("title: &loop [*loop]", "", "", "limit of 32 levels"),
        ("title: " + "[" * 5000, "", "", "limit of 32 levels"),
        ("policies: {a: &a {miss: fetch}, b: {<<: *a, cache: lru, cache: lfu}}", "", "", "'cache' is already"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_named_with_its_place_and_mend(scenario, more, old, new, message):
    with pytest.raises(InputError, match=message):
        moesim.run(scenario(more, old, new))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(": ", ":\t").replace("\n", "\t\n").encode(),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: ("---\n" + text.replace("\n", "  \n\n") + "---\n").encode(),
    ],
)
def test_a_scenario_reads_the_same_however_it_was_saved(scenario, save):
    path = scenario("title: Café\n")
    clean = read_document(path).value
    path.write_bytes(save(path.read_text(encoding="utf-8")))
    assert read_document(path).value == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_scenario_in_another_encoding_is_told_so(scenario, encoding):
    path = scenario("title: Café\n")
    path.write_bytes(path.read_text(encoding="utf-8").encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_document(path)


def test_mutated_scenarios_end_in_a_result_or_a_message(scenario):
    path = scenario(
        "policies:\n  a: {cache: {name: lfu, half_life: 2}, set: {seeds: 1}}\nsweep: {budget.experts: [1, 3]}\n"
    )
    words, rng, results = path.read_text().replace("\n", " \n ").split(" "), random.Random(0), 0
    junk = ["", "[]", "{}", "null", "-1", "0", "true", "1e400", "x", "[1]", "{a: 1}", "'", "99999999999999999999"]
    for _ in range(400):
        mutant, at = list(words), rng.randrange(len(words))
        mutant[at] = rng.choice(
            [rng.choice(junk) + words[at].lstrip("0123456789abcdefghijklmnopqrstuvwxyz."), *words[:2]]
        )
        path.write_text(" ".join(mutant).replace(" \n ", "\n"))
        try:
            results += (moesim.run(path)["total_s"].dropna() >= 0).all()
        except InputError as error:
            assert path.name in str(error)
    assert 0 < results < 400


def test_an_override_keeps_the_rest_of_a_preset_and_ends_that_keys_sweep(scenario):
    path = scenario("sweep: {budget.experts: [1, 2]}", "{bandwidth: 10 GB/s}", "pcie4-x16")
    [run] = load_scenario(path, {"hardware.pcie.latency": "1 ms", "budget.experts": 3}).runs
    assert (run.scenario.hardware.pcie.latency, run.scenario.hardware.pcie.name) == (1e-3, "pcie4-x16")
    assert run.scenario.budget.experts == 3


def test_a_bad_override_is_blamed_on_the_command_line(scenario):
    with pytest.raises(InputError, match=r"--set costs\.shared: costs\.shared: '5' has no unit"):
        load_scenario(scenario(), {"costs.shared": 5})


def test_a_sweep_reaches_a_policys_options_and_a_policy_may_change_the_rest(scenario):
    more = "policies:\n  v1.0: {cache: lfu, set: {budget.experts: 3}}\nsweep: {policies.v1.0.cache.half_life: [2, 4]}"
    runs = load_scenario(scenario(more)).runs
    assert [run.scenario.policies["v1.0"].cache["half_life"] for run in runs] == [2, 4]
    assert runs[0].scenario.budget.experts == 3


def test_bits_requantise_a_preset():
    [run] = load_scenario({"model": "gpt-oss-120b"}, {"model.bits": 8}).runs
    assert run.scenario.model.expert_bytes[0] == 24_883_200


def test_a_share_of_the_requests_becomes_the_profile(scenario, tmp_path):
    path = scenario("profile: 50%\npolicies: {static: {cache: static}}")
    np.save(tmp_path / "ids.npy", np.array([[3, 3, 3], [3, 3, 1]]).reshape(2, 3, 1, 1))
    assert moesim.run(path).loc[0, ["tokens", "hits"]].tolist() == [3, 2]


def test_the_json_schema_takes_what_runs_and_refuses_a_misspelt_key(scenario):
    schema = json.loads(json.dumps(json_schema()))
    written = yaml.safe_load(scenario("policies: {a: {cache: {name: lfu, half_life: 2}}}\nseeds: 2").read_text())
    jsonschema.validate(written, schema)
    jsonschema.validate(written | {"hardware": "dgx-h100", "model": "deepseek-v3"}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written | {"budget": {"expert": 2}}, schema)


def test_a_label_that_only_looks_like_a_choice_is_refused(scenario):
    with pytest.raises(InputError, match=r"Write `belady: {cache: belady}`"):
        load_scenario(scenario("policies: {lru: , belady: }"))


def test_a_part_is_set_after_its_whole_at_every_sweep_point(scenario):
    path = scenario("seed: 7\nsweep: {hardware.pcie.bandwidth: [1 GB/s], hardware.pcie: [pcie3-x16, pcie4-x16]}")
    runs = load_scenario(path, {"hardware.pcie.latency": "5 ms", "seeds": [1]}).runs
    links = [run.scenario.hardware.pcie for run in runs]
    assert [(link.name, link.bandwidth, link.latency) for link in links] == [
        (f"pcie{n}-x16", 1e9, 5e-3) for n in (3, 4)
    ]
    assert {run.seed for run in runs} == {1}


def test_changing_part_of_a_gpus_usual_link_keeps_the_rest():
    base = {"model": "mixtral-8x7b", "hardware": {"gpu": "rtx-4090"}}
    usual, changed = (
        load_scenario(base, change).runs[0].scenario.hardware for change in ({}, {"hardware.pcie.bandwidth": "1 GB/s"})
    )
    assert (changed.pcie.bandwidth, changed.pcie.latency) == (1e9, usual.pcie.latency)


def test_a_star_sweeps_every_policy_that_has_the_option(scenario):
    more = "policies: {a: {cache: lfu}, b: {cache: lru}, c: {cache: {name: lfu}}}\n"
    more += "sweep: {policies.*.cache.half_life: [3]}"
    caches = [run.scenario.policies[run.label].cache for run in load_scenario(scenario(more)).runs]
    assert [cache.get("half_life") for cache in caches] == [3, None, 3]


def test_a_trace_whose_model_cannot_be_sized_is_refused_with_a_model_that_mends_it():
    config = {"model_type": "novel_moe", "num_experts": 4}
    trace = Trace.from_requests([np.zeros((3, 2, 1), int)], experts=4, provenance=Provenance(config=config))
    scenario = {"trace": trace, "model": {"expert_size": "1 MB"}, "costs": {"shared": "1 ms"}}
    with pytest.raises(InputError, match="novel_moe") as refusal:
        load_scenario(scenario)
    mend = yaml.safe_load(str(refusal.value).split("`")[-2].replace("SIZE", "1 MB"))
    assert load_scenario(scenario | mend).runs[0].scenario.model.routed_bytes == 8e6
