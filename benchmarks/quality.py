"""The tables of docs/findings/quality.md, from the folders that `moesim quality` wrote.

python benchmarks/quality.py FOLDER [FOLDER ...]
"""

import sys

import pandas as pd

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


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print_table(load_results(folder))
