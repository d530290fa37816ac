"""The commands that print the manual's tables."""

import re

import moesim
from moesim.scenario.schema import Scenario


def test_every_column_of_results_is_explained(cli):
    scenario = {
        "model": {"layers": 2, "experts": 4, "top_k": 1, "expert_size": "1 MB"},
        "costs": {"shared": "1 ms"},
        "workload": {"requests": 3, "prompt_tokens": 2, "output_tokens": 3, "slo": {"tpot": "1 s"}},
    }
    table = moesim.run(scenario)
    columns = {re.sub(r".*_(low|high)$", r"*_\1", name) for name in [*table, *moesim.compare(table)]}
    assert columns <= set(re.findall(r"`([\w*]+)`", cli("columns").out))


def test_every_key_of_a_scenario_has_a_row(cli):
    printed, schema = cli("schema", "--markdown").out, Scenario.model_json_schema()
    parts = [schema, *(part.get("anyOf", [part])[-1] for part in schema["$defs"].values())]
    keys = {key for part in parts for key in part["properties"]}
    assert set(re.findall(r"^\| `(\w+)` \|", printed, re.MULTILINE)) == keys - {"preset", "source"}
    assert "## `workload.slo`" in printed and "| `role` | `prefill`, `decode`, `both` | `both` |" in printed


def test_the_list_of_commands_cuts_no_description_short(cli):
    assert not [line for line in cli("--help").out.splitlines()[1:] if line.endswith("...")]


def test_it_says_its_version(cli):
    assert re.fullmatch(r"moesim \d+\.\d+\.\d+\n", cli("--version").out)


def test_policies_lists_each_kind_with_its_default_and_options(cli):
    listed = cli("policies").out
    assert "cache (default: lru)" in listed and "balancer (default: least-loaded)" in listed
    assert "Options: shallow: 4" in listed
