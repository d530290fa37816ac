"""The figures of docs/findings/quality.md, from the folders that `moesim quality` wrote.

python benchmarks/quality.py FOLDER [FOLDER ...] [--plot FILE.png]
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib import pyplot as plt

from moesim import load_results


def rises(table: pd.DataFrame) -> pd.DataFrame:
    """Perplexity and its interval, in percent above the first row's."""
    return 100 * (table[["perplexity", "perplexity_low", "perplexity_high"]] / table.perplexity.iloc[0] - 1)


def print_table(table: pd.DataFrame) -> None:
    first = table.iloc[0]
    print(f"\n{first.scored_tokens:,} tokens in {first.lanes} shards; the exact perplexity is {first.perplexity:.4f}")
    for (_, row), rise in zip(table.iterrows(), rises(table).to_numpy(), strict=True):
        cells = (
            row.policy,
            f"{row.tpot_mean_ms:.2f}",
            f"{row.tpot_p99_ms:.2f} ({first.tpot_p99_ms / row.tpot_p99_ms:.2f}×)",
            *([f"{row.internode_bytes / first.internode_bytes:.1%}"] if first.internode_bytes else []),
            f"{row.mean_k:.3f}",
            f"{row.weight_changed:.2%}",
            "{:+.2f}% ({:+.2f}, {:+.2f})".format(*rise),
            f"{row.kl:.4f} ({row.kl_low:.4f}, {row.kl_high:.4f})",
        )
        print("| " + " | ".join(cells) + " |")


def draw_fronts(table: pd.DataFrame, path: Path) -> None:
    """A front is the rows whose labels start with one word, and begins at the row labelled `exact`."""
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    families = table.policy.str.split().str[0]
    costs = {
        "Perplexity above the exact model's (%)": rises(table),
        "KL from the exact model (nats a token)": table[["kl", "kl_low", "kl_high"]],
    }
    for axes, (name, cost) in zip(panels, costs.items(), strict=True):
        for family, marker in zip(families[table.lossy].unique(), "os^Dv", strict=False):
            rows = families == family
            rows |= (families == "exact") & (rows.sum() > 1)
            middle, low, high = cost[rows].to_numpy().T
            spread = [middle - low, high - middle]
            axes.errorbar(middle, table.tpot_p99_ms[rows], xerr=spread, marker=marker, capsize=2, label=family)
        axes.axhline(table.tpot_p99_ms[0], color="grey", linestyle="--", label=f"{table.policy[0]}, exact")
        axes.set(xlabel=name, ylim=(0, 1.08 * table.tpot_p99_ms.max()))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("p99 TPOT (ms)")
    panels[1].legend(frameon=False, loc="upper right", bbox_to_anchor=(1, 0.9))
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, help="Draw the first folder's fronts here.")
    arguments = parser.parse_args()
    tables = [load_results(folder) for folder in arguments.folders]
    for table in tables:
        print_table(table)
    if arguments.plot:
        draw_fronts(tables[0], arguments.plot)


if __name__ == "__main__":
    main()
