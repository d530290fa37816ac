"""Fit the simulator's `llama.cpp` engine to the runs that had a whole model on one CUDA GPU.

    python benchmarks/llama_cpp_engine.py ROWS.csv

Each run is brought to today's build by the backend's own factors. The figures go in `presets/engines.yaml`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from moesim.accuracy.validation.llama_runs import Case, LlamaRuns
from moesim.accuracy.validation.reading import read_measurements
from moesim.plan.one_machine.model_file import ModelFile
from moesim.plan.one_machine.prediction import usual_times
from moesim.system.cost_table import DISPATCH, ONCE, ROUTER, CostTable
from moesim.system.costs import Engine
from moesim.system.formulas import reached
from moesim.system.hardware import Hardware
from moesim.system.model import Model, changed
from moesim.system.system import System

GUESSES = {"step": 300e-6, "kernels": 1.5, "read_speed": 1, "math_speed": 0.7, "attention_speed": 0.7}


def with_bits(file: ModelFile) -> Model:
    model = file.model
    bits = {"bits": file.shared.sum() / sum(layer.params for layer in model.stack)}
    bits |= {"expert_bits": file.expert.mean() / model.expert_params, "head_bits": file.head / model.head_params}
    return Model.model_validate(changed(model.config, {name: 8 * each for name, each in bits.items()}))


def simulated(costs: CostTable, case: Case) -> float:
    """Seconds: the middle step's, for each step. A batch uses all the experts evenly."""
    run, model = case.run, case.file.model
    size = min(case.flags.ubatch, run.tokens) if run.prompt else 1
    reaches = np.array([reached(each, run.depth + (run.tokens - size) / 2, size) for each in costs.reaches])
    parts = costs.step(size, 1, *reaches.T)[:, 0]
    used = model.experts if run.prompt else model.top_k
    experts = costs.expert(np.full((model.layers, 1, used), size * model.top_k / used)).sum()
    layers = parts[costs.part_of].sum() + model.layers * (parts[ROUTER] + parts[DISPATCH] + costs.launch[0])
    return run.tokens / size * (parts[ONCE] + layers + experts)


def main() -> None:
    (_, table), predictor, rows = read_measurements(Path(sys.argv[1]), {}), LlamaRuns(), []
    for cells in table.to_dict("records"):
        file, machine, flags, run = case = predictor.case(predictor.parse(cells))
        if machine.backend.name == "cuda" and len(machine.gpus) == 1 and not flags.cpu_moe:
            today, then = (sum(usual_times(file, each, flags, run)) for each in (replace(machine, build=0), machine))
            seconds = run.tokens / cells["measured_tokens_per_s"] * today / then
            rows.append({"case": case, "rig": cells["rig"], "test": run.test, "seconds": seconds})
    rows = pd.DataFrame(rows)
    places = [(case.file, case.machine.gpus[0].name) for case in rows["case"]]
    systems = {place: (with_bits(place[0]), Hardware.model_validate({"gpu": place[1]})) for place in set(places)}

    def misses(values: np.ndarray) -> np.ndarray:
        engine = Engine.model_validate("llama.cpp").model_copy(update=dict(zip(GUESSES, np.exp(values), strict=True)))
        costs = {place: System(*each, engine=engine).costs for place, each in systems.items()}
        return np.log(rows["seconds"].to_numpy() / list(map(simulated, map(costs.get, places), rows["case"])))

    start, weights = np.log(list(GUESSES.values())), rows.groupby("rig")["rig"].transform("size").to_numpy() ** -0.5
    fit = least_squares(lambda x: np.append(misses(x) * weights, 0.1 * (x - start)), start, loss="soft_l1", f_scale=0.1)
    print(", ".join(f"{name}: {value:.3g}" for name, value in zip(GUESSES, np.exp(fit.x), strict=True)))
    rows = rows.assign(error=100 * np.abs(np.expm1(misses(fit.x))))
    print(rows.groupby("test").agg(machines=("rig", "nunique"), rows=("rig", "size"), median=("error", "median")))


if __name__ == "__main__":
    main()
