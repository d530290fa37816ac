"""p99 TPOT of `time-aware` against every published placement and replica pair, on requests that no placement saw.

    python benchmarks/placement.py [--public FOLDER] [--only TEXT]

The Mixtral rows need FOLDER, with the public traces of real_traces.py. docs/findings/clusters.md has the method.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from printing import Table, joined, print_tables
from real_traces import SHIPPED

import moesim

HELD_OUT_TOKENS = 6144  # about what each real trace has outside its profile
TWO_NODES = {"preset": "dgx-h100", "nodes": 2, "gpus": 4}
CLUSTERS = {
    "4 H100": {"hardware": {"preset": "dgx-h100", "gpus": 4}},
    "8 H100": {"hardware": "dgx-h100"},
    "8 H100, TP attention": {"hardware": "dgx-h100", "parallel": {"attention": 8}},
    "2 × 4 H100": {"hardware": TWO_NODES},
    "2 × 4 H100, hierarchical": {"hardware": TWO_NODES, "parallel": {"dispatch": "hierarchical"}},
    "2 × 4 H100, overlap": {"hardware": TWO_NODES, "parallel": {"overlap": True}},
    "4 × 8 H100": {"hardware": {"preset": "dgx-h100", "nodes": 4}, "parallel": {"fp8_dispatch": True}},
    "4 L40S, PCIe": {"hardware": {"gpu": "l40s", "gpus": 4}},
    "4 H100 + 4 A100": {"hardware": {"gpu": ["h100-sxm"] * 4 + ["a100-sxm"] * 4}},
}
# For each model: the extra slots a layer on each cluster, and the tokens a step.
BATCHES = (2, 8, 32, 256, 4096)  # the last is compute-bound for Mixtral and Granite
GRID = {
    "mixtral-8x7b": (
        {
            "4 H100": (0, 4, 8),
            "8 H100": (0, 8, 16),
            "8 H100, TP attention": (8,),
            "2 × 4 H100": (8,),
            "2 × 4 H100, overlap": (8,),
            "4 H100 + 4 A100": (8,),
        },
        BATCHES,
    ),
    "granite-3.1-1b-a400m": (
        {
            "4 L40S, PCIe": (8, 32),
            "8 H100": (8,),
            "2 × 4 H100": (0, 8, 32),
            "2 × 4 H100, hierarchical": (8,),
            "2 × 4 H100, overlap": (8,),
        },
        BATCHES,
    ),
    "deepseek-v3": ({"4 × 8 H100": (0, 32, 64)}, (32, 256, 4096)),  # on synthetic routing
}


def policies(extra: int) -> dict[str, Any]:
    """By label. The first four use no extra slots, and `oracle` is the bound."""
    lines: dict[str, Any] = {name: {"placement": name} for name in ("contiguous", "round-robin", "affinity", "oracle")}
    for replica in ("nearest", "random", "balanced", "fewest-experts", "lplb")[: 5 if extra else 1]:
        lines[f"{replica} {extra}"] = {"placement": {"name": "eplb", "redundant": extra}, "replica": replica}
    return lines | {f"ours {extra}": {"placement": {"name": "time-aware", "redundant": extra}, "replica": "time-aware"}}


def compare(scenario: dict[str, Any], extras: tuple[int, ...], batch: int) -> Iterator[dict[str, Any]]:
    """A row of p99 TPOTs for each number of extra slots. Requests arrive prefilled, so a step has `batch` tokens."""
    output = min(max(HELD_OUT_TOKENS // batch, 12), 128)
    workload = {"concurrency": batch, "max_batch": batch, "max_batch_tokens": batch, "prefilled": True}
    workload |= {"requests": max(HELD_OUT_TOKENS // output, batch), "prompt_tokens": 128, "output_tokens": output + 1}
    lines = {label: line for extra in extras for label, line in policies(extra).items()}
    table = moesim.run(scenario | {"workload": workload, "policies": lines}).set_index("policy")
    assert (table.status == "ok").all() and not table.misses.any(), table.status.tolist()
    for extra in extras:
        p99, ours = table.tpot_p99_ms[list(policies(extra))], table.loc[f"ours {extra}"]
        assert p99.min() >= p99["oracle"] - 1e-9, "the bound was passed"
        yield {
            "extra": extra,
            "batch": batch,
            "nearest": p99[f"nearest {extra}"],
            "ours": ours.tpot_p99_ms,
            "chooses": ours.t_policy_s > 0,
            "bound": p99["oracle"],
            "best": p99.drop(["oracle", ours.name]).min(),
        }


def tables(rows: pd.DataFrame) -> Table:
    """Times are those of the smallest batch that has 8 tokens or more. Gains are ranges over the smaller batches."""
    gains = ["On `nearest`", "At 4,096", "On the best", "At 4,096"]
    yield ["Model", "GPUs", "Extra slots", "`nearest`/`time-aware`/bound (ms)", *gains]
    for setting, own in rows.groupby(["model", "cluster", "extra"], sort=False):
        times, largest = own[own.batch >= 8].iloc[0][["nearest", "ours", "bound"]], own.batch == BATCHES[-1]
        cells = [_span((own[rival] / own.ours)[each]) for rival in ("nearest", "best") for each in (~largest, largest)]
        yield [*map(str, setting), joined(times), *cells]
    yield []
    gain = rows.best / rows.ours
    yield ["Settings", "It chooses in", "Over 2% ahead of the best pair", "Over 2% behind", "Least gain"]
    yield [*map(str, (len(rows), rows.chooses.sum(), (gain > 1.02).sum(), (gain < 0.98).sum())), f"{gain.min():.3f}"]


def _span(values: pd.Series) -> str:
    return "–".join(dict.fromkeys(f"{each:.2f}" for each in (values.min(), values.max())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--public", type=Path, metavar="FOLDER")
    parser.add_argument("--only", default="", help="keep the settings whose 'model cluster' has this text")
    options = parser.parse_args()
    sources = {
        "mixtral-8x7b": options.public and {"trace": options.public / "mixtral-8x7b.npz", "profile": "50%"},
        "granite-3.1-1b-a400m": {"trace": SHIPPED / "granite-chat.safetensors"},
        "deepseek-v3": {"trace": {"requests": 128, "prompt_tokens": 0, "decode_tokens": 64}},
    }
    rows = [
        {"model": model, "cluster": cluster} | row
        for model, (clusters, batches) in GRID.items()
        for cluster, extras in clusters.items()
        if sources[model] and options.only in f"{model} {cluster}"
        for batch in batches
        for row in compare({"model": model} | sources[model] | CLUSTERS[cluster], extras, batch)
    ]
    print_tables(tables(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
