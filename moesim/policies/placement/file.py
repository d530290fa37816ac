import numpy as np

from moesim.errors import InputError
from moesim.policies.history import History
from moesim.policies.placement.base import Placer


class FromFile(Placer):
    """Takes the placement from JSON in SGLang's `--init-expert-location` layout. A scenario gives just the path."""

    name = "file"
    reads_file = True

    path: str = ""
    physical_to_logical_map: list[list[int]] | None = None

    def place(self, history: History) -> np.ndarray:
        system, site = self.cluster.system, self.cluster.site
        model, table = site.whole.model, np.array(self.physical_to_logical_map)
        if len(table) == model.all_layers:  # SGLang has rows for dense layers too
            table = table[model.moe_layer_ids]
        if len(table) != model.layers or table.shape[1] % system.units:
            raise InputError(
                f"{self.path} has {len(table)} layers of {table.shape[1]} slots. "
                f"It needs {model.layers} layers, each a multiple of {system.units} slots."
            )
        return table.reshape(model.layers, system.units, -1)[site.layers]
