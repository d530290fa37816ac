"""NCCL's collectives inside one node. `bytes` is each GPU's whole buffer, as nccl-tests reports it."""

from typing import Literal

import numpy as np
import simpy
from pydantic import Field

from moesim.accuracy.validation.base import Constant, Predictor, Row
from moesim.engine.fabric import Fabric
from moesim.engine.stage.traffic import Traffic, ring_bytes
from moesim.system.deployment import Parallel
from moesim.system.hardware import MAX_GPUS, Hardware
from moesim.system.model import Model
from moesim.system.spec import Count
from moesim.system.system import System


class Collective(Row):
    gpu: str
    gpus: Count = Field(ge=2, le=MAX_GPUS)
    collective: Literal["all_reduce", "all_gather", "reduce_scatter", "alltoall"]
    bytes: Count


class Collectives(Predictor):
    title = "NCCL collectives"
    row = Collective
    unit = "collective and GPU count"
    held_together = ("collective", "gpus")
    shown_by = ("gpu", "collective")

    def seconds(self, row: Collective) -> float:
        ring = row.collective != "alltoall"
        traffic, one_byte = self.once((row.gpu, row.gpus, ring), lambda: self._one_byte(row, ring))
        laps = 2 if row.collective == "all_reduce" else 1  # it is a reduce-scatter and then an all-gather
        link_bytes = row.bytes * one_byte * (laps / 2 if ring else 1)
        return traffic.seconds(link_bytes[:, None], 0, 1, float(laps * (row.gpus - 1))).item()

    def constants(self, row: Collective) -> list[Constant]:
        hardware = self._hardware(row)
        link = hardware.nvlink or hardware.pcie
        # A PCIe link's `bandwidth` is that of copies from the host, which a collective does not measure.
        rates = ["bandwidth"] if hardware.nvlink else ["peer_share", "crowding"]
        fields = ("latency", "hop", "handshake", *rates)
        return [Constant("links", link.name, field) for field in fields] if link and link.name else []

    def _hardware(self, row: Collective) -> Hardware:
        written = {"gpu": row.gpu, "gpus": row.gpus}
        return self.once((row.gpu, row.gpus), lambda: Hardware.model_validate(written, context=self.presets))

    def _one_byte(self, row: Collective, ring: bool) -> tuple[Traffic, np.ndarray]:
        """What each link carries for one byte of each GPU's buffer, in an all-reduce or an all-to-all."""
        count, sizes = row.gpus, {"expert_size": "1 B", "activation_size": "1 B"}
        model = Model.model_validate({"layers": 1, "experts": count, "top_k": count, **sizes})
        parallel = Parallel.model_validate({"attention": count if ring else 1})
        system = System(model, self._hardware(row), parallel=parallel)
        traffic = Traffic(system, Fabric(simpy.Environment(), system.topology.capacity, system.topology.latency))
        if ring:
            return traffic, ring_bytes(system)[0]
        to_everyone = np.tile(np.arange(count, dtype=np.int32), (1, count, 1, 1))
        traffic.all_to_all_seconds(to_everyone, 1, np.arange(count))
        return traffic, traffic.crossings[:, 0] / count
