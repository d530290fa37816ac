from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.policies.routing._deadline import Deadline
from moesim.policies.routing._nodes import nodes_holding, unit_nodes
from moesim.policies.routing._quantile import RunningQuantile
from moesim.policies.routing.base import Routed, Routing
from moesim.system.spec import Time
from moesim.trace import NO_EXPERT

Share = Annotated[float, Field(ge=0, le=1)]

# The expected KL of dropping an expert is its gate weight squared, times this much more in the first twelfth of the
# layers and in the last one. It was measured on Granite's profile requests, from the Fisher information of the gates.
_OUTER_LAYERS = 5.0


class Posterior(Routing):
    """Does without the experts that save most time or traffic for the least expected change in the output.

    Where experts are offloaded, it drops missing ones from the decode steps that are on course to overrun a deadline,
    which are the steps that set p99. The deadline is `tpot`, or else the soonest that changes about `budget` of the
    gate weight. The default is small, because some text loses several times more than other text to the same drops. A
    step runs late rather than drop one of the tenth of misses that matter most. Over several nodes, it drops the
    transfers that carry least, to keep `internode` of those bytes; `budget` does not limit that.

    A dropped expert's weight goes to no other, which changes Granite's output less than a swap or a rescaling does.
    """

    name = "posterior"
    lossy = True
    rescales = False

    tpot: Time | None = None
    budget: Share = 0.0015
    internode: Share = 0.5

    def start(self) -> None:
        layers = self.cluster.system.model.layers
        self.sensitivity = np.ones(layers) / _OUTER_LAYERS
        self.sensitivity[: max(layers // 12, 1)] = self.sensitivity[-1] = 1
        self.deadline: Deadline | None = None
        self.transfers = RunningQuantile()
        self.spans_nodes = self.cluster.system.hardware.nodes > 1 and self.internode < 1

    def reroute(self, routed: Routed) -> np.ndarray:
        ids = self._drop_transfers(routed) if self.spans_nodes else routed.ids
        # A prompt needs nearly every expert, so a step that holds one gains nothing.
        return self._drop_misses(routed, ids) if routed.worlds and routed.decoding == len(ids) else ids

    def _drop_misses(self, routed: Routed, ids: np.ndarray) -> np.ndarray:
        self.deadline = self.deadline or Deadline(routed.worlds[0], self.tpot, self.budget)
        absent = routed.missing[ids]
        experts, weights = ids[absent], routed.weights[absent]
        shares = np.bincount(experts, weights + 1e-9) / len(ids)
        missing = shares.nonzero()[0]
        harms = np.bincount(experts, weights**2)[missing] * (self.sensitivity[routed.layer] / len(ids))
        dropped = missing[self.deadline.drop(routed, harms, shares[missing])]
        return np.where((ids[..., None] == dropped).any(axis=2), NO_EXPERT, ids) if len(dropped) else ids

    def _drop_transfers(self, routed: Routed) -> np.ndarray:
        """A transfer takes a token to one node, GPU or expert, as dispatch does. Its experts stay or go together."""
        system, ids, placement = self.cluster.system, routed.ids, routed.placement
        home_nodes = system.topology.node[routed.homes]
        at_home = nodes_holding(placement, routed.layer, system)[home_nodes[:, None], ids]
        remote = ~at_home & (placement.copies[routed.layer, ids] > 0)
        token, unit = remote.nonzero()[0], placement.replicas[routed.layer, ids[remote], 0] // placement.places
        by_dispatch = {"hierarchical": unit_nodes(system)[unit], "per-expert": ids[remote]}
        destination = by_dispatch.get(system.parallel.dispatch, unit)
        _, transfer = np.unique(token * (placement.nowhere + 1) + destination, return_inverse=True)
        harms = np.bincount(transfer, routed.weights[remote] ** 2) * self.sensitivity[routed.layer]
        remote[remote] = ~self.transfers.keep(harms, self.internode * len(harms))[transfer]
        return np.where(remote, NO_EXPERT, ids)

    def hints(self) -> list[str]:
        if self.deadline or self.spans_nodes:
            return []
        return ["routing `posterior` changed nothing: no decode step missed an expert, and none is on another node."]
