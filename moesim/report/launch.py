"""The commands that start a run's servers in SGLang 1.0.1 or vLLM 0.36, and each pool's placement as a file."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd
from typing import Any

import numpy as np

from moesim.policies.placement.base import EMPTY
from moesim.scenario import Scenario
from moesim.study.startup import pool_placements
from moesim.system.model import Model
from moesim.system.servers import Site, sites_of
from moesim.system.startup import obstacles
from moesim.system.support import DEEPEP_MOST_TOKENS, placement_refusal

Flags = dict[str, Any]  # True is a flag with no value, and what is false is left out
_SGLANG_PREFILL_TOKENS = 16384  # its default
_DEEPEP_TOKENS = 128  # that SGLang sizes a rank's low-latency buffers for by default


@dataclass(frozen=True)
class Launch:
    """Of one pool's servers. If they `learn`, the engine goes on to balance the experts by the loads that it sees."""

    scenario: Scenario
    site: Site
    slots: np.ndarray
    file: str  # the name of its placement
    learn: bool

    @cached_property
    def location(self) -> dict[str, list[list[int]]]:
        return expert_location(self.slots, self.scenario.model)

    @property
    def redundant(self) -> int:
        return len(self.location["physical_to_logical_map"][0]) - self.scenario.model.experts

    @cached_property
    def in_order(self) -> bool:
        """Whether the experts lie as an engine lays them out by itself."""
        held, (layers, _, _), experts = self.slots[self.slots != EMPTY], self.slots.shape, self.scenario.model.experts
        return np.array_equal(held, np.tile(np.arange(experts), layers)) and not self.scenario.rebalance

    @property
    def gpus(self) -> int:
        return sum(len(stage.gpus) for stage in self.site.stages)

    @property
    def nodes(self) -> int:
        """As engines count them, each with as many of the server's GPUs."""
        nodes = Counter(gpu // self.scenario.hardware.gpus for stage in self.site.stages for gpu in stage.gpus)
        return self.gpus // gcd(*nodes.values())

    @property
    def drafts(self) -> int:
        return self.scenario.speculation.drafts if self.scenario.speculation else 0

    @property
    def needs_draft_model(self) -> bool:
        return bool(self.drafts) and not self.scenario.model.draft_layers

    @property
    def limits(self) -> tuple[int, int]:
        """The requests and the tokens of an attention group's step."""
        workload = self.site.workload(self.scenario.workload)
        batch = workload.max_batch
        if self.all_to_all and self.site.pool.role != "prefill":
            batch = min(batch, DEEPEP_MOST_TOKENS * self.site.pool.parallel.attention // (1 + self.drafts))
        return batch, max(workload.max_batch_tokens, batch * (1 + self.drafts))

    @property
    def all_to_all(self) -> str:
        """The library, if tokens are sent only to their experts."""
        stage = self.site.stages[0].system
        if not stage.has_all_to_all:
            return ""
        return "mori" if any(gpu.backend == "rocm" for gpu in stage.hardware.gpu) else "deepep"

    @property
    def low_latency(self) -> bool:
        pool = self.site.pool
        return pool.parallel.dispatch == "per-expert" or (pool.parallel.dispatch == "flat" and pool.role == "decode")

    def memory_share(self, besides: float = 0) -> float:
        """Of a GPU's, if a budget limits it."""
        budget, gpus = self.site.pool.budget.gpu, self.scenario.hardware.gpu
        return min(round((budget + besides) / min(gpu.memory for gpu in gpus), 2), 1) if budget and gpus else 0

    def commands(self, engine: str, model: str) -> Iterator[str]:
        pool = self.site.pool
        if self.scenario.servers:
            role = "" if pool.role == "both" else f" {pool.role}"
            servers = f"{pool.count}{role} server{'s' * (pool.count > 1)} of {self.gpus} GPU{'s' * (self.gpus > 1)}"
            shares = pool.count > 1 and self.gpus < self.scenario.hardware.gpus
            yield f"# {servers}." + " Give each its own GPUs and ports." * shares
        if not self.in_order and (cause := placement_refusal(engine, self.scenario.model)):
            yield f"# {cause}"
            return
        if self.nodes > 1:
            headless = " Add --headless after the first." * (engine == "vllm")
            yield f"# On each of a server's {self.nodes} nodes, with RANK from 0, and HEAD as the first.{headless}"
        if self.needs_draft_model:
            yield "# DRAFT is an EAGLE-3 head for the model. If it has draft layers of its own, set model.draft_layers."
        yield (_sglang if engine == "sglang" else _vllm)(self, shlex.quote(model))


def launches(scenario: Scenario, arrays: Mapping[str, np.ndarray], stem: str, learn: bool = False) -> list[Launch]:
    firsts = {site.pool_number: site for site in reversed(sites_of(scenario.system))}
    placements, learn = pool_placements(arrays, len(firsts)), learn or bool(scenario.rebalance)
    return [
        Launch(scenario, firsts[number], slots, f"{stem}{f'-pool{number}' * (len(firsts) > 1)}.json", learn)
        for number, slots in enumerate(placements)
    ]


def launch_text(engine: str, pools: list[Launch], model: str = "MODEL") -> str:
    """A shell's lines, to run beside the placement files; or in comments, why the engine would not start."""
    scenario = pools[0].scenario
    redundant = [None if each.in_order and engine == "vllm" else each.redundant for each in pools]
    lines = [f"# {each}" for each in obstacles(scenario.system, redundant, engine)]
    return "".join(f"{line}\n" for line in lines or (line for each in pools for line in each.commands(engine, model)))


def _sglang(launch: Launch, model: str) -> str:
    stage, pool, (batch, tokens) = launch.site.stages[0].system, launch.site.pool, launch.limits
    groups, placed = stage.groups, not placement_refusal("sglang", stage.model)
    mode = "low_latency" if launch.low_latency else "auto" if pool.role == "both" else "normal"
    flags: Flags = {
        "--model-path": model,
        "--disaggregation-mode": pool.role != "both" and pool.role,
        "--max-running-requests": batch * groups,
        "--chunked-prefill-size": pool.role != "decode" and tokens * groups,
        "--max-prefill-tokens": pool.role != "decode" and tokens > _SGLANG_PREFILL_TOKENS and tokens,
        "--cuda-graph-max-bs-decode": pool.role != "prefill" and batch,
        "--mem-fraction-static": launch.memory_share(),
        "--kv-cache-dtype": stage.model.kv_bits == 8 and "fp8_e4m3",
        "--moe-a2a-backend": launch.all_to_all,
        "--deepep-mode": launch.all_to_all and mode,
        "--enable-two-batch-overlap": pool.parallel.overlap,
        "--enable-dp-lm-head": groups > 1,
        "--moe-dense-tp-size": groups > 1 and pool.parallel.attention == 1 and bool(launch.all_to_all) and 1,
        "--speculative-algorithm": launch.drafts and ("EAGLE3" if launch.needs_draft_model else "EAGLE"),
        "--speculative-draft-model-path": launch.needs_draft_model and "DRAFT",
        "--speculative-num-steps": launch.drafts,
        "--speculative-eagle-topk": launch.drafts and 1,
        "--speculative-num-draft-tokens": launch.drafts and launch.drafts + 1,
        "--enable-eplb": launch.learn and not launch.in_order and stage.units > 1,
        "--pp-size": pool.parallel.pipeline > 1 and pool.parallel.pipeline,
        "--node-rank": launch.nodes > 1 and "$RANK",
        "--dist-init-addr": launch.nodes > 1 and "$HEAD:20000",
        "--nnodes": launch.nodes,
        "--tp-size": stage.gpus,
        "--ep-size": stage.units,
        "--attn-dp-size": groups,
        "--ep-num-redundant-experts": placed and str(launch.redundant),
        "--init-expert-location": placed and shlex.quote(launch.file),
    }
    sent = ceil(batch * (1 + launch.drafts) / pool.parallel.attention)
    buffers = launch.all_to_all == "deepep" and mode != "normal" and sent > _DEEPEP_TOKENS
    setting = f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={sent} " * buffers
    return f"{setting}python -m sglang.launch_server {_spelled(flags)}"


def _vllm(launch: Launch, model: str) -> str:
    """It takes no placement file for these models, so its own EPLB fills the same number of slots."""
    stage, pool, (batch, tokens) = launch.site.stages[0].system, launch.site.pool, launch.limits
    backend = launch.all_to_all and f"{launch.all_to_all}_{'low_latency' if launch.low_latency else 'high_throughput'}"
    balances, role = not launch.in_order and stage.units > 1, {"prefill": "kv_producer", "decode": "kv_consumer"}
    drafter = {"method": "eagle3", "model": "DRAFT"} if launch.needs_draft_model else {"method": "mtp"}
    flags: Flags = {
        "--tensor-parallel-size": pool.parallel.attention,
        "--data-parallel-size": stage.groups > 1 and stage.groups,
        "--pipeline-parallel-size": pool.parallel.pipeline > 1 and pool.parallel.pipeline,
        "--enable-expert-parallel": stage.units > 1,
        "--all2all-backend": backend,
        "--enable-dbo": pool.parallel.overlap,
        "--enable-eplb": balances,
        "--eplb-config": balances and _json(num_redundant_experts=launch.redundant),
        "--max-num-seqs": batch,
        "--max-num-batched-tokens": batch * (1 + launch.drafts) if pool.role == "decode" else tokens,
        "--gpu-memory-utilization": launch.memory_share(stage.engine.reserve),
        "--kv-cache-dtype": stage.model.kv_bits == 8 and "fp8",
        "--speculative-config": launch.drafts and _json(**drafter, num_speculative_tokens=launch.drafts),
        "--kv-transfer-config": pool.role in role and _json(kv_connector="NixlConnector", kv_role=role[pool.role]),
        "--nnodes": launch.nodes > 1 and launch.nodes,
        "--node-rank": launch.nodes > 1 and "$RANK",
        "--master-addr": launch.nodes > 1 and "$HEAD",
    }
    return f"vllm serve {model} {_spelled(flags)}"


def _json(**fields: Any) -> str:
    return shlex.quote(json.dumps(fields, separators=(",", ":")))


def _spelled(flags: Flags) -> str:
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags.items() if value)


def expert_location(slots: np.ndarray, model: Model) -> dict[str, list[list[int]]]:
    """From `[layers, units, places]`.

    SGLang passes every key on as an argument, so there may be no other. It wants a row for each layer, dense ones too,
    the same number of slots on each unit, and an expert in every slot. A spare slot repeats one of its own unit's
    experts, which sends no token anywhere new; only on a unit with none does it hold another's.
    """
    slots = np.take_along_axis(slots, (slots == EMPTY).argsort(axis=2, kind="stable"), axis=2)
    slots = slots[..., : (slots != EMPTY).sum(axis=2).max()]
    in_order = np.arange(slots[0].size) % model.experts
    spare = np.where(slots[..., :1] == EMPTY, in_order.reshape(slots[0].shape), slots[..., :1])
    table = np.tile(in_order, (model.all_layers, 1))
    table[model.moe_layer_ids] = np.where(slots == EMPTY, spare, slots).reshape(len(slots), -1)
    return {"physical_to_logical_map": table.tolist()}
