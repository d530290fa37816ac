"""The cost model's time for an expert, as tables that a kernel can read."""

from typing import NamedTuple

import numpy as np

from moesim.policies.cluster import Cluster

_KNOTS = 96


class Curves(NamedTuple):
    """Layers and units that take the same time are of one *kind*."""

    seconds: np.ndarray  # [kinds, tokens + 1] of one expert, by its tokens
    kind: np.ndarray  # [layers, units]
    launch: np.ndarray  # [units]

    @classmethod
    def of(cls, cluster: Cluster, tokens: int) -> "Curves":
        """For experts of up to that many tokens, on the GPUs as fast as they are now."""
        system, slowdown = cluster.system, cluster.slowdown
        knots = np.unique(np.append(0, np.geomspace(1, tokens, _KNOTS).round())).astype(int)
        layers, by_unit = system.model.layers, (system.units, system.parallel.experts)
        seconds = system.costs.expert(np.tile(knots, (layers, system.gpus, 1))) * slowdown[:, None]
        seconds = seconds.reshape(layers, *by_unit, -1).max(axis=2).reshape(-1, len(knots))
        rows: dict[bytes, int] = {}
        kind = np.array([rows.setdefault(row.tobytes(), len(rows)) for row in seconds])
        tables = [np.interp(np.arange(tokens + 1), knots, np.frombuffer(row, seconds.dtype)) for row in rows]
        return cls(np.array(tables), kind.reshape(layers, -1), system.costs.launch.reshape(by_unit).max(axis=1))
