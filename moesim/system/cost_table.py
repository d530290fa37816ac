"""How long compute takes, as a table of coefficients for the closed forms in `formulas`."""

from typing import NamedTuple

import numpy as np

from moesim.errors import Infeasible
from moesim.system.formulas import Numbers, expert_seconds, part_seconds

# The parts of a step besides its routed experts. Each layer pays the first three; ONCE is before the first router; and
# from SHARED on, each is the shared work of some layers.
ROUTER, FORECAST, DISPATCH, ONCE, SHARED = range(5)


class CostTable(NamedTuple):
    """Times are seconds. Layers that cost the same share a row."""

    parts: np.ndarray  # [parts, gpus, coefficients] for `part_seconds`
    part_of: np.ndarray  # [layers] the part that is each MoE layer's shared work
    reaches: np.ndarray  # [reaches, 3] for `reached`
    experts: np.ndarray  # [rows, gpus, 5] for `expert_seconds`
    cpu: np.ndarray  # [rows, 3] for `cpu_seconds`; NaN if the CPU's speed is unknown
    row_of: np.ndarray  # [layers]
    launch: np.ndarray  # [gpus] paid once by a layer that runs any expert
    cpu_launch: float = 0.0  # the same, on the CPU
    offload: float = 0.0  # paid by a layer that can miss
    operation: float = 0.0  # of a policy, on the host
    draft: float = 0.0  # each drafted token of a step
    draft_layers: float = 0.0  # and that many times a mean layer of the step
    draft_heads: float = 0.0  # and the head
    issue: float = 0.0  # the host takes this long over a step with prompts, while the GPUs work
    reserve: int = 0  # bytes of each GPU that hold neither weights nor KV cache

    def step(self, tokens: float, requests: float, entries: Numbers = (), pairs: Numbers = ()) -> np.ndarray:
        """`[parts, gpus]`, with that load in each attention group. `entries` and `pairs` are as `reached` has them."""
        return part_seconds(self.parts.transpose(2, 0, 1), tokens, requests, entries, pairs)

    def decoding(self, requests: float) -> np.ndarray:
        """The same, for requests that decode with no context."""
        return self.step(requests, requests)

    def expert(self, tokens: np.ndarray, layers: slice = slice(None)) -> np.ndarray:
        """The time of each expert from its tokens, both `[..., layers, gpus, slots]`; zero for no tokens."""
        return expert_seconds(self.experts[self.row_of[layers]].transpose(2, 0, 1)[..., None], tokens.astype(float))

    def check_cpu(self) -> None:
        if np.isnan(self.cpu).any():
            raise Infeasible(
                "Experts cannot run on a CPU of unknown speed. Give `hardware.host` with its `flops`, or "
                "`costs.cpu_expert`."
            )
