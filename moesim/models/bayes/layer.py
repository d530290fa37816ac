"""The sparse MoE layer: route, run only the chosen experts, and add up their weighted outputs."""

import torch
from torch import Tensor, nn

from moesim.models.bayes.config import LayerConfig
from moesim.models.bayes.router import BayesianRouter, Routing, SwitchRouter, TopKRouter
from moesim.trace import NO_EXPERT


class SparseMoE(nn.Module):
    """With `router: dense` it has no router, and one network as wide as `top_k` experts."""

    def __init__(self, config: LayerConfig, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.router = _router(config)
        count, width = (config.experts, 1) if self.router else (1, config.top_k)
        width *= config.expert_hidden
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(config.hidden, width), nn.ReLU(inplace=True), nn.Linear(width, outputs))
            for _ in range(count)
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Routing | None]:
        """`[tokens, hidden]` to `[tokens, outputs]`, with the routing that ran."""
        if self.router is None:
            return self.experts[0](features), None
        routing = self.router(features)
        return self.combine(features, routing.ids, routing.weights), routing

    def combine(self, features: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Run each expert once, on the tokens that name it in `ids` `[tokens, k]`."""
        total = features.new_zeros(len(features), self.outputs, dtype=torch.float32)
        empty, *counts = torch.bincount(ids.flatten() - NO_EXPERT, minlength=len(self.experts) + 1).tolist()
        places = ids.flatten().argsort(stable=True)[empty:]  # grouped by expert
        if not len(places):
            return total
        tokens = places // ids.shape[1]
        groups = features.index_select(0, tokens).split(counts)
        outputs = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True) if len(group)])
        return total.index_add_(0, tokens, outputs * weights.flatten()[places, None].float())


def moe_layers(model: nn.Module) -> list[SparseMoE]:
    return [module for module in model.modules() if isinstance(module, SparseMoE)]


def _router(config: LayerConfig) -> TopKRouter | None:
    match config.router:
        case "dense":
            return None
        case "top-k":
            return TopKRouter(config.hidden, config.experts, config.top_k)
        case "switch":
            return SwitchRouter(config.hidden, config.experts, config.capacity_factor)
    monte_carlo = config.router == "monte-carlo"
    return BayesianRouter(config.hidden, config.experts, config.top_k, monte_carlo, config.prior_scale)
