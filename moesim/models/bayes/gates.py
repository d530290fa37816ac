"""Between a model's routers and the simulation: what a router says, and how the experts then run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moesim.errors import OnlyDrops
from moesim.models.bayes.access import access_probabilities
from moesim.models.bayes.layer import SparseMoE
from moesim.models.bayes.router import BayesianRouter
from moesim.models.capture.layouts import Routing, layout_of
from moesim.models.capture.routers import Call, Scoring, find_routers, shares
from moesim.models.k_quants import k_quantised
from moesim.trace import NO_EXPERT

_ROUNDING = 0.02  # of a share of the gate weight, in bfloat16


class Gates:
    def __init__(self, model: nn.Module) -> None:
        self.routers = find_routers(model)
        layout_of(self.routers[0]).check_changeable()
        blocks = {child: block for block in model.modules() for child in block.children()}
        owners = [blocks[router] for router in self.routers]
        self._runners = [owner if isinstance(owner, SparseMoE) else owner.get_submodule("experts") for owner in owners]
        self._scorings: dict[int, Scoring] = {}  # by layer
        self._normalises: bool | None = None
        self._coarse: dict[tuple[int, int], nn.Module] = {}  # by layer and bits
        self._owed: list[tuple[int, Tensor, Tensor, Tensor]] = []  # bits, and rows, ids and weights

    def signals(self, layer: int, call: Call, routing: Routing) -> dict[str, np.ndarray]:
        """Those of a trace that describe this very router, each `[rows, experts]`."""
        router = self.routers[layer]
        signals = {"scores": self.scores(layer, call, routing)}
        if isinstance(router, BayesianRouter):
            belief = router.forward(call.inputs)
            signals["access"] = access_probabilities(belief.mean.cpu(), belief.variance.cpu(), router.top_k)
        return {name: values.cpu().numpy() for name, values in signals.items()}

    def changed(
        self, layer: int, call: Call, routing: Routing, ran: np.ndarray, rescaled: np.ndarray, bits: np.ndarray
    ) -> Routing:
        """The routing that runs `ran` `[rows, k]`, each expert weighed by its score as the model weighs its own.

        `rescaled` `[rows]` is `Routing.rescales`. `bits` `[rows, k]` is above zero where a quantised copy runs.
        """
        ids = torch.as_tensor(ran, device=routing.ids.device).to(routing.ids)
        scores, own = self.scores(layer, call, routing), self._unscaled(layer, routing)
        kept, runs = ids[:, :, None] == routing.ids[:, None], ids != NO_EXPERT
        chosen, total = scores.gather(1, routing.ids), own.sum(1, keepdim=True)
        if (runs & ~kept.any(2)).any() and not torch.allclose(shares(own), shares(chosen), atol=_ROUNDING):
            raise OnlyDrops(
                f"{type(self.routers[layer]).__name__} does not weigh experts by their scores, so there is no weight "
                "for one that it did not choose. Measure only policies that drop or quantise experts."
            )
        others = scores.gather(1, ids.clamp(min=0)) * total / chosen.sum(1, keepdim=True).clamp(min=1e-30)
        weights = torch.where(kept.any(2), (kept * own[:, None]).sum(2), others) * runs
        if self._weights_sum_alike(layer, call):
            weights = torch.where(torch.as_tensor(rescaled[:, None]).to(ids.device), shares(weights) * total, weights)
        same = (ids == routing.ids).all(1, keepdim=True)
        weights = torch.where(same, routing.weights, (weights * self._scales(layer, ids)).to(routing.weights))
        for width in np.unique(bits[bits > 0]).tolist():
            rows, places = torch.as_tensor(np.argwhere(bits == width).T, device=ids.device)
            self._owed.append((width, rows, ids[rows, places, None], weights[rows, places, None]))
            weights[rows, places] = 0
        return Routing(routing.logits, weights, torch.where(ids == NO_EXPERT, routing.ids, ids))

    @contextmanager
    def quantised_copies(self) -> Iterator[None]:
        """In this block, each layer adds the output of the copies that `changed` left to run."""
        with ExitStack() as hooks:
            for layer, runner in enumerate(self._runners):
                hooks.enter_context(runner.register_forward_hook(partial(self._add_copies, layer)))
            yield

    def _add_copies(self, layer: int, runner: nn.Module, args: tuple, output: Any) -> None:
        """`args` open with the experts' input, which may be normed or projected otherwise than the router's."""
        total = output[0] if isinstance(output, tuple) else output
        while self._owed:
            bits, rows, ids, weights = self._owed.pop()
            if len(args) < 3 and not isinstance(runner, SparseMoE):
                raise OnlyDrops(
                    f"{type(runner).__name__} is not told which experts to run, so a quantised copy cannot stand in "
                    "for one. Leave out the policies with `miss: low-precision`."
                )
            inputs = args[0].flatten(0, -2)[rows]
            if (layer, bits) not in self._coarse:
                self._coarse[layer, bits] = _quantised(runner, bits)
            copy = self._coarse[layer, bits]
            run = copy.combine if isinstance(copy, SparseMoE) else copy.forward
            total.view(-1, total.shape[-1]).index_add_(0, rows, run(inputs, ids, weights).to(total))

    def scores(self, layer: int, call: Call, routing: Routing) -> Tensor:
        if layer not in self._scorings:
            self._scorings[layer] = call.scoring()
        return self._scorings[layer](routing.logits)

    def _scales(self, layer: int, ids: Tensor) -> Tensor | float:
        """Gemma 4 multiplies each gate weight by a scale of the expert's own."""
        scales = getattr(self.routers[layer], "per_expert_scale", None)
        return 1.0 if scales is None else scales[ids].float()

    def _unscaled(self, layer: int, routing: Routing) -> Tensor:
        return routing.weights.float() / self._scales(layer, routing.ids)

    def _weights_sum_alike(self, layer: int, call: Call) -> bool:
        """Whether the model normalises a token's gate weights. Families differ in how they say so, or do not say."""
        if self._normalises is None:
            probes = (call.again(call.inputs * factor) for factor in (0, 1, -1, 8))
            sums = torch.cat([self._unscaled(layer, probe).sum(1) for probe in probes])
            self._normalises = bool(sums.max() < 1.02 * sums.min())
        return self._normalises


def _quantised(runner: nn.Module, bits: int) -> nn.Module:
    """A copy whose matrices are rounded to that many bits."""
    hooks = (hook for module in runner.modules() for hook in module._forward_hooks.values())
    copy = deepcopy(runner, {id(hook): hook for hook in hooks})  # a hook leads to the whole run, which is not to copy
    for name, matrix in copy.named_parameters():
        if matrix.ndim > 1 and "bias" not in name:
            for each in matrix if matrix.ndim > 2 else [matrix]:
                each.copy_(k_quantised(each.float(), bits))
    return copy
