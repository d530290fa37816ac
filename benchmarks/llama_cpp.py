"""Fit llama.cpp's backends to measured runs, and give the errors on machines that the fit left out.

    python benchmarks/llama_cpp.py ROWS.csv [--write]

Each machine is predicted by constants and bands that were fitted to all the others. `--write` replaces the presets.
"""

import argparse
import textwrap
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

from moesim.accuracy.validation.llama_runs import LlamaRuns
from moesim.accuracy.validation.reading import read_measurements
from moesim.plan.one_machine.prediction import corrected, covariance, prior, setup_of
from moesim.plan.one_machine.speed import Times, Work, seconds, work
from moesim.system.llama_cpp import Measured

BACKENDS = ["cuda", "rocm", "vulkan", "metal", "sycl"]
# Round guesses, which a constant leaves only as far as the rows demand.
GPU = {"read": 0.88, "launch": 5e-6, "unpack": 0.15, "math": 0.5, "scaling": 0.3, "token": 2e-7, "tile": 32}
GPU |= {"cache_read": 0.6, "attention": 0.3, "early_launch": 1.3, "early_math": 1.3, "handoff": 1e-4, "staging": 1e10}
CPU = {"read": 0.66, "launch": 2e-6, "core_token": 5e10, "codebook": 1.5}
# No row tells of these. `core_batch` is assumed. Attention keeps the ratio to it, or to `core_token`, that llama-bench
# gave on one core of an AMD EPYC with a random model.
CORE = {"core_batch": 5e10, "core_cache": 4.5e9, "core_attention": 4.5e10, "core_plain": 2e10}
FREEDOM, APART = 0.8, 0.4  # standard deviations of a constant's logarithm, and of one backend's from the others'
NARROWER = {"read": 0.08}  # no kernel reads faster than the data sheet says
UNITS = {"launch": ("us", 1e-6), "token": ("us", 1e-6), "handoff": ("us", 1e-6), "staging": ("GB/s", 1e9)}
UNITS |= dict.fromkeys(["core_token", *CORE], ("GFLOP/s", 1e9))
BANDS = {"pp": "prompt_band", "tg": "generation_band"}
HEADER = "# Written by benchmarks/llama_cpp.py. docs/findings/accuracy.md gives the rows, and the errors.\n"


class Rows:
    """A fit's values are logarithms: the GPU's constants, the CPU's, and each backend's offsets."""

    def __init__(self, path: Path) -> None:
        _, self.table = read_measurements(path, {})
        predictor = LlamaRuns()
        cases = [predictor.case(predictor.parse(cells)) for cells in self.table.to_dict("records")]
        self.work = Work(*np.array([work(*case) for case in cases], float).T)
        self.measured = np.array([case.run.tokens for case in cases]) / self.table["measured_tokens_per_s"].to_numpy()
        self.backend = np.array([max(pd.Index(BACKENDS).get_indexer([e.machine.backend.name])[0], 0) for e in cases])
        self.setups = [setup_of(case.file, case.machine) for case in cases]
        self.priors = [prior(case.machine, case.run) for case in cases]
        self.rig, self.test = self.table["rig"].to_numpy(), self.table["test"].to_numpy()
        self.groups = list(self.table.groupby(["rig", "test"]).indices.values())
        self.start = np.append(np.log([*GPU.values(), *CPU.values()]), np.zeros(len(GPU) * len(BACKENDS)))
        scales = np.array([NARROWER.get(name, 1) for name in GPU])
        self.pull = (
            np.concatenate([FREEDOM * scales, [FREEDOM] * len(CPU), APART * scales.repeat(len(BACKENDS))]) ** -2.0
        )

    def constants(self, values: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        common, cpu, apart = np.split(values, np.cumsum([len(GPU), len(CPU)]))
        gpu = np.exp(common[:, None] + apart.reshape(len(GPU), -1))
        return dict(zip(GPU, gpu, strict=True)), dict(zip(CPU, np.exp(cpu), strict=True)) | CORE

    def times(self, values: np.ndarray) -> np.ndarray:
        """`[rows, parts]`."""
        gpu, cpu = self.constants(values)
        gpu = {name: each[self.backend] for name, each in gpu.items()}
        return np.array(seconds(self.work, SimpleNamespace(**gpu), SimpleNamespace(**cpu))).T

    def fit(self, which: np.ndarray) -> np.ndarray:
        """Generalised least squares, so that one machine's many rows count as one machine, with Student's tails."""
        values = self.start
        for _ in range(20):
            times = self.times(values)
            base, shares = np.log(times.sum(axis=1)), times / times.sum(axis=1, keepdims=True)
            nudged = [np.log(self.times(values + 1e-4 * each).sum(axis=1)) for each in np.eye(len(values))]
            both = np.column_stack([np.log(self.measured) - base, (np.array(nudged) - base).T / 1e-4])
            for rows in self.groups:
                sizes, axes = np.linalg.eigh(
                    covariance(shares[rows], [self.setups[e] for e in rows], self.priors[rows[0]])
                )
                both[rows] = axes / np.sqrt(sizes) @ axes.T @ both[rows]
            misses, slopes = both[:, 0], both[:, 1:]
            weighted = slopes.T * (which * 5 / (4 + misses**2))
            step = np.linalg.solve(
                weighted @ slopes + np.diag(self.pull), weighted @ misses + self.pull * (self.start - values)
            )
            values = values + step * min(1, 0.5 / np.abs(step).max())
        return values

    def left_out(self) -> pd.DataFrame:
        """For each row, with no run of its machine and then with each other one: the log error, and its deviation."""
        times = np.zeros((len(self.rig), len(Times._fields)))
        for rig in set(self.rig):
            times[self.rig == rig] = self.times(self.fit(self.rig != rig))[self.rig == rig]
        found = []
        for rows in self.groups:
            for known, row in ((known, row) for known in (None, *rows) for row in rows if row != known):
                runs = [] if known is None else [self._run(known, times[known])]
                after, spread = corrected(Times(*times[row]), self.setups[row], runs, self.priors[row])
                kind = "no run" if known is None else "its first run" if known == rows[0] else "any one run"
                found.append(
                    (kind, self.rig[row], self.test[row], row, np.log(self.measured[row] / sum(after)), spread)
                )
        return pd.DataFrame(found, columns=["known", "rig", "test", "row", "miss", "spread"])

    def _run(self, row: int, usual: np.ndarray) -> Measured:
        return Measured(test=self.test[row], setup=self.setups[row], seconds=self.measured[row], usual=usual.tolist())


def held_out_errors(rows: Rows) -> pd.DataFrame:
    """With the `band` that the other machines' errors give each row, and whether it `held`, both in percent."""
    errors = rows.left_out()
    # Of a machine's many pairs of runs, one for each row is kept, so that no machine outweighs its rows.
    pairs = errors[errors["known"] != "no run"].sample(frac=1, random_state=0).drop_duplicates("row")
    errors = pd.concat([errors[errors["known"] != "any one run"], pairs.assign(known="any one run")], ignore_index=True)
    errors["kind"] = errors["test"].map(BANDS).where(errors["known"] == "no run", "fitted_band")
    reach = {rig: bands(errors[errors["rig"] != rig]) for rig in set(errors["rig"])}
    width = errors["spread"] * [reach[each.rig][each.kind] for each in errors.itertuples()]
    return errors.assign(held=100.0 * (errors["miss"].abs() <= width), band=100 * np.expm1(width))


def bands(errors: pd.DataFrame) -> dict[str, float]:
    """The standard deviations that hold 80% of each kind of error."""
    return (errors["miss"].abs() / errors["spread"]).groupby(errors["kind"]).quantile(0.8).to_dict()


def summary(errors: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    errors = errors.assign(error=100 * np.expm1(errors["miss"]), size=lambda table: table["error"].abs())
    counts = {"machines": ("rig", "nunique"), "rows": ("row", "nunique")}
    sizes = {"median": ("size", "median"), "mean": ("size", "mean"), "worst": ("size", "max")}
    others = {"bias": ("error", "median"), "in_band": ("held", "mean"), "band": ("band", "median")}
    return errors.groupby(by).agg(**counts, **sizes, **others).round(1)


def preset(name: str, figures: dict[str, float], extra: str, source: str) -> str:
    def written(field: str, value: float) -> str:
        unit, scale = UNITS.get(field, ("", 1))
        return f"{field}:~{value / scale:.3g}~{unit}".rstrip("~")

    text = f'{name}: {{{", ".join(written(*each) for each in figures.items())}, {extra}source: "{source}"}}'
    return textwrap.fill(text, 120, subsequent_indent="  ").replace("~", " ")


def write_presets(rows: Rows, reach: dict[str, float]) -> None:
    (gpu, cpu), entries = rows.constants(rows.fit(np.ones(len(rows.rig), bool))), []

    def source(used: np.ndarray) -> str:
        return f"Measured: fitted to public runs of llama-bench from {len(set(rows.rig[used]))} of the machines."

    for index, name in enumerate(BACKENDS):
        figures, pipelines = {field: each[index] for field, each in gpu.items()}, name in ("cuda", "rocm")
        used = (rows.backend == index) & (rows.work.read > 0)
        entries.append(preset(name, figures | reach, "pipelines:~true, " * pipelines, source(used)))
    rest = " Attention is from one AMD EPYC. Assumed: core_batch."
    entries.append(preset("cpu", cpu | reach, "", source(rows.work.ram_read > 0) + rest))
    Path(str(files("moesim.system") / "presets/backends.yaml")).write_text(HEADER + "\n" + "\n\n".join(entries) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    errors = held_out_errors(rows := Rows(options.rows))
    offloaded = np.where(rows.work.ram_read + rows.work.copy > 0, "experts in RAM", "all on the GPU")
    errors = errors.assign(place=offloaded[errors["row"]], backend=rows.table["backend"].to_numpy()[errors["row"]])
    tables = [summary(errors, by) for by in (["known"], ["known", "test"])]
    tables += [summary(errors[errors["known"] == "no run"], ["test", by]) for by in ("place", "backend")]
    print(*(each.to_string() for each in tables), sep="\n\n")
    if options.write:
        write_presets(rows, bands(errors))


if __name__ == "__main__":
    main()
