"""What a GPU does about the experts that a layer needs and its cache lacks."""

import numpy as np

from moesim.compiled import Hook
from moesim.errors import InputError
from moesim.policies.routing.base import Routed
from moesim.policies.view import Fired, GpuPolicy


class Miss(GpuPolicy):
    """Write `on_cpu`, to say which missing experts run on the CPU. The engine fetches the others."""

    kind = "miss"
    fetches = True  # whether it ever leaves an expert to be fetched
    bits = 0  # for each weight of its quantised copies

    multipath: bool = False  # see the policy of that name

    @property
    def uses_cpu(self) -> bool:
        return self._overrides(Miss, "on_cpu")

    def on_cpu(self, missing: dict[int, int], fired: Fired) -> list[int]:
        """Some keys of `missing`, which maps each missing expert to its number of tokens."""
        if not hasattr(self._kernel, "on_cpu"):
            return []
        asked, keys = fired.copy("missing", "loads"), np.array(list(missing), int)
        asked.choices, asked.missing[: len(keys)] = len(keys), keys
        asked.loads[keys % self.world.experts] = list(missing.values())
        return asked.answer[: self._kernel.on_cpu(asked)].tolist()

    def on_cpu_hook(self, fired: Fired) -> Hook:
        """How the engine calls `on_cpu`."""
        if self._overrides(Miss, "on_cpu"):
            return Hook(lambda: self._checked_on_cpu(fired))
        return Hook(getattr(self._kernel, "on_cpu", None), Fired)

    def _checked_on_cpu(self, fired: Fired) -> int:
        first = fired.layer * self.world.experts
        missing = {key: fired.loads.item(key - first) for key in fired.missing[: fired.choices].tolist()}
        chosen = dict.fromkeys(self.on_cpu(missing.copy(), fired))
        if not chosen.keys() <= missing.keys():
            raise InputError(f"miss `{self.name}` sent the CPU an expert that is not missing.")
        return fired.give(chosen)

    def reserve(self, room: int, size: int, bits: float) -> int:
        """The bytes of a GPU's `room` that it keeps for itself, given the largest expert's size and bits a weight."""
        return 0

    def degrade(self, routed: Routed, ids: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
        """For a `lossy` policy: `ids` without the experts that it skips, and the keys that run as quantised copies.

        `missing` is `[experts + 1]`, for this GPU. Each key maps to the bytes to fetch, 0 if its copy is there.
        """
        return ids, {}
