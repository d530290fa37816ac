"""The servers and stages of a saved run, and what each is called."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moesim.scenario import Scenario
from moesim.system.servers import sites_of
from moesim.system.system import System


class NamedStage(NamedTuple):
    """A name is empty where there is no other to tell it from."""

    name: str  # as in "decode 2, stage 1"
    pool: str  # the same for those that hold alike, as in "decode, stage 1"
    gpus: range
    system: System


def saved_scenario(scenario: Mapping[str, Any]) -> Scenario:
    """A saved run's scenario, without its policies: they may be those of a plugin that is not loaded."""
    servers = [{key: each[key] for key in each.keys() - {"policy"}} for each in scenario.get("servers") or ()]
    return Scenario.model_validate({**scenario, "servers": servers, "policies": {}})


def named_stages(scenario: Mapping[str, Any]) -> Iterator[NamedStage]:
    roles, numbers = [each["role"] for each in scenario.get("servers") or ()], Counter[str]()
    for site in sites_of(saved_scenario(scenario).system):
        role = site.pool.role
        server = f"{role.replace('both', 'server')} {numbers[role]}" if roles else ""
        pool = "" if len(roles) < 2 else role if roles.count(role) == 1 else f"pool {site.pool_number}"
        numbers[role] += 1
        for number, share in enumerate(site.stages):
            stage = f"stage {number}" if len(site.stages) > 1 else ""
            name, pool_name = (", ".join(filter(None, [start, stage])) for start in (server, pool))
            yield NamedStage(name, pool_name, share.gpus, share.system)


def gpu_names(scenario: Mapping[str, Any]) -> dict[int, str]:
    """As in "GPU 9 (decode 0)"."""
    stages = named_stages(scenario)
    return {gpu: f"GPU {gpu}" + (f" ({each.name})" if each.name else "") for each in stages for gpu in each.gpus}
