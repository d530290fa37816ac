"""The machine that a router is trained beside: a scenario's cache or nodes, and its `routing: nearby`.

The experts that run in training are those that the policy picks. The loss gains a smooth count of those that were not
at hand, whose gradient falls on the tokens that could go either way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from moesim.compiled import compiled
from moesim.engine import Job
from moesim.engine.fleet import Fleet
from moesim.engine.gpu.expert_cache import ExpertCache
from moesim.errors import InputError, located
from moesim.models.bayes.gates import Gates
from moesim.models.capture.layouts import Routing
from moesim.models.capture.routers import Call, watch
from moesim.policies.keys import CACHED
from moesim.policies.routing._nodes import nodes_holding
from moesim.policies.routing.nearby import Nearby, prefer
from moesim.scenario import load_scenario

SOFTNESS = 0.4  # the width of the smooth count's step, relative to `nearby`'s default bonus


@dataclass
class Served:
    """What the routers did on the machine, with an entry for each call of a router."""

    away: list[np.ndarray] = field(default_factory=list)  # [sequences] experts that ran and were not at hand
    smooth_away: list[Tensor] = field(default_factory=list)  # their mean for a token, with a gradient


class Machine:
    """Sequences are served one after another, from empty caches, or start from each node in turn."""

    def __init__(self, job: Job) -> None:
        stage = Fleet(job).servers[0].stage
        self.system, self.policy = job.system, job.choices["routing"].make()
        self.near = np.stack([nodes_holding(stage.plan.placement, at, self.system) for at in range(self.layers)])
        self.cache = stage.gpus[0].cache if stage.gpus else None
        if len(stage.gpus) > 1 or (self.cache and (len(self.cache.pools) < self.layers or self.cache.policy._kernel)):
            raise InputError(
                "Training takes a layer at a time, so it can offload only on one GPU whose layers have slots of their "
                "own. Use `cache: layer-lru`."
            )
        if self.cache and min(self.cache.unpinned_room // self.cache.world.sizes) < self.system.model.top_k:
            raise InputError("A layer has fewer slots than a token has experts. Raise `budget.experts`.")
        if not self.cache and self.near.all():
            raise InputError("Every expert is at hand, so there is nothing to learn. Add `budget.experts`, or nodes.")

    @classmethod
    def of(cls, scenario: Path) -> "Machine":
        """That of the scenario's first policy with `routing: nearby`."""
        comparison = load_scenario(scenario)
        with located(scenario):
            for run in comparison.runs:
                if isinstance(run.scenario.policies[run.label].choices["routing"].make(), Nearby):
                    return cls(comparison.inputs.job(run.scenario, run.label, run.seed))
            raise InputError("no policy has `routing: nearby`, which is the one that a router learns beside. Add it.")

    @property
    def layers(self) -> int:
        return self.system.model.layers

    @property
    def description(self) -> str:
        """The settings that decide which experts run, for a run's fingerprint."""
        room = self.cache and (self.cache.policy.name, self.cache.unpinned_room.tolist())
        return repr((vars(self.policy), room, self.near.tobytes()))

    @contextmanager
    def beside(self, model: nn.Module, length: int) -> Iterator[Served]:
        """In this block the model runs the experts that the policy picks. Its sequences have `length` tokens."""
        gates, served = Gates(model), Served()

        def visit(layer: int, call: Call, routing: Routing) -> Routing:
            self._check(len(gates.routers), routing.logits.shape[1], routing.ids.shape[1])
            # `gates` probes a router with extra calls, which must not use up a sampling router's random numbers.
            with torch.random.fork_rng([call.inputs.device] if call.inputs.is_cuda else []):
                scores = gates.scores(layer, call, routing)
                shares = scores / scores.gather(1, routing.ids.clamp(min=0)).sum(1, keepdim=True)
                ids, at_hand = self.serve(layer, shares.detach().double().cpu().numpy(), length)
                changed = gates.changed(layer, call, routing, ids, np.ones(len(ids), bool), np.zeros_like(ids))
            served.smooth_away.append(smooth_away(self.policy, shares, at_hand, ids.shape[1]).mean())
            served.away.append(np.take_along_axis(~at_hand, ids, 1).reshape(len(ids) // length, -1).sum(axis=1))
            return changed

        with watch(gates.routers, visit):
            yield served

    def serve(self, layer: int, scores: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """From scores `[tokens, experts]`: the experts that run `[tokens, k]`, and those that were at hand."""
        values, ids = self.policy.values(scores), np.zeros((len(scores), self.system.model.top_k), np.int64)
        at_hand = self.near[layer, np.arange(len(scores)) // length % self.near.shape[1]]
        bonus = np.broadcast_to(self.policy.boost(ids.shape[1]), len(scores)).astype(float)
        if self.cache:
            _serve_from(self.cache, layer, values, at_hand, bonus, ids)
        else:
            _serve(values, at_hand, bonus, ids)
        return ids, at_hand

    def _check(self, *shape: int) -> None:
        model = self.system.model
        if shape != (wanted := (model.layers, model.experts, model.top_k)):
            raise InputError(
                f"The machine's scenario is for layers, experts and top k of {wanted}, and the model has {shape}. "
                "Give the scenario this model's `trace` or `model`."
            )


def smooth_away(policy: Nearby, shares: Tensor, at_hand: np.ndarray, top_k: int) -> Tensor:
    """`[tokens]`: how many experts the policy picks that are not at hand, with a sigmoid in place of each comparison.

    The j-th best of them runs if it beats the (k + 1 − j)-th best expert at hand by more than the bonus.
    """
    values = shares.clamp(min=1e-30).log() if policy.to == "logit" else shares
    held = torch.as_tensor(at_hand, device=values.device)
    away = values.masked_fill(held, -torch.inf).topk(top_k).values
    rivals = values.masked_fill(~held, -torch.inf).topk(top_k).values.flip(1)
    lead = away - rivals - torch.as_tensor(policy.boost(top_k)).to(values).reshape(-1, 1)
    return (lead / (SOFTNESS * policy.default_bonus(top_k))).sigmoid().sum(1)


@compiled
def _serve(values: np.ndarray, at_hand: np.ndarray, bonus: np.ndarray, ids: np.ndarray) -> None:
    for token in range(len(ids)):
        prefer(values[token], at_hand[token], bonus[token], ids[token])


@compiled
def _serve_from(
    cache: ExpertCache, layer: int, values: np.ndarray, at_hand: np.ndarray, bonus: np.ndarray, ids: np.ndarray
) -> None:
    """As in a GPU's turn, resident experts run first, and then the missing ones land, each by its id."""
    pool, first = cache.pools[layer], layer * cache.experts
    keys = range(first, first + cache.experts)
    while pool.count:
        cache.release(pool.after[pool.head], layer)
    for token in range(len(ids)):
        for key in keys:
            at_hand[token, key - first] = cache.held[key] > 0
        prefer(values[token], at_hand[token], bonus[token], ids[token])
        cache.protected.keep_first(0)
        for expert in ids[token]:
            cache.protected.add(first + expert)
        for key in keys:
            if cache.protected.has[key] and cache.held[key] == CACHED:
                pool.touch(key)
        for key in keys:
            if cache.protected.has[key] and not cache.held[key]:
                cache.claim(key, layer)
