"""One fused MoE layer on one GPU, with its tokens spread evenly over the experts."""

from typing import Literal

import numpy as np
from pydantic import Field

from moesim.accuracy.validation.base import Constant, Predictor, Row, bits_of
from moesim.errors import InputError
from moesim.system.cost_table import DISPATCH, ROUTER, CostTable
from moesim.system.hardware import Gpu, Hardware
from moesim.system.model import Model
from moesim.system.spec import Count
from moesim.system.system import System


class Kernel(Row):
    gpu: str
    weights: str
    hidden: Count = Field(le=2**20)
    expert_width: Count = Field(le=2**20)
    experts: Count
    top_k: Count
    tokens: Count = Field(le=2**30)
    activated_experts: Count | None = Field(None, description="By default, as many as the tokens can reach")
    matrices: Literal[2, 3] = Field(3, description="An expert without a gate has two")

    @property
    def bits(self) -> float:
        return bits_of(self.weights)


class Kernels(Predictor):
    title = "MoE kernels"
    row = Kernel
    unit = "shape"
    held_together = ("hidden", "expert_width", "experts", "top_k")
    shown_by = ("gpu", "weights")

    def seconds(self, row: Kernel) -> float:
        shape = (row.gpu, row.bits, row.hidden, row.expert_width, row.experts, row.top_k, row.matrices)
        costs = self.once(shape, lambda: self._costs(row))
        choices = row.tokens * row.top_k
        used = row.activated_experts or min(choices, row.experts)
        if not row.top_k <= used <= min(choices, row.experts):
            raise InputError(f"{row.tokens} tokens of top-{row.top_k} cannot activate {used} of {row.experts} experts.")
        tokens = (choices + np.arange(used)) // used
        around = costs.decoding(row.tokens)[[ROUTER, DISPATCH]].sum() + costs.launch
        return around.item() + float(costs.expert(tokens[None, None]).sum())

    def constants(self, row: Kernel) -> list[Constant]:
        fields = ["launch", "bandwidth_efficiency", "activation_speed"]
        fields.append("fp8_efficiency" if row.bits == 8 else "flops_efficiency")
        if row.bits < 8:
            fields = Gpu.model_validate(row.gpu, context=self.presets).narrow_fields(row.bits)
        return [Constant("gpus", row.gpu, field) for field in fields]

    def _costs(self, row: Kernel) -> CostTable:
        shape = {"layers": 1, "experts": row.experts, "top_k": row.top_k, "hidden": row.hidden, "bits": row.bits}
        model = Model.model_validate(shape | {"expert_params": row.matrices * row.hidden * row.expert_width})
        return System(model, Hardware.model_validate({"gpu": row.gpu}, context=self.presets)).costs
