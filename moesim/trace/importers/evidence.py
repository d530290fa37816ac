"""What a dump's numbers show of its layout, where its names say nothing.

Neighbouring tokens share experts, and neighbouring layers do not. A router never names an expert twice. A counter is
no expert's id.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from moesim.trace.loops import overlap
from moesim.trace.trace import NO_EXPERT

ROWS_SEEN = 20_000
DEEPEST = 128  # more layers than any model has


def leads(these: np.ndarray, those: np.ndarray) -> bool:
    """Whether the first shares are higher beyond doubt. Shares near 1 are copies, which say nothing of real routing."""
    if min(these.size, those.size) < 16 or these.mean() > 0.9:
        return False
    error = np.sqrt(these.var() / these.size + those.var() / those.size)
    return bool(these.mean() - those.mean() > max(4 * error, 0.03))


def neighbours(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What some rows of `[tokens, layers, k]` share with the next token's, and with the next layer's."""
    rows = ids[:512, :512][:, ids[:512, :512].any(axis=(0, 2)), None]  # dense layers are all alike
    return overlap(rows[1:], rows[:-1]).ravel(), overlap(rows[:, 1:], rows[:, :-1]).ravel()


def looks_transposed(ids: np.ndarray) -> bool:
    by_token, by_layer = neighbours(ids)
    return leads(by_layer, by_token)


def names_twice(ids: Iterable[Any]) -> bool:
    """Whether a list repeats an expert. One of zeros was never filled in."""
    chosen = [each for each in ids if isinstance(each, int) and each != NO_EXPERT]
    return any(chosen) and len(set(chosen)) < len(chosen)


def is_counter(numbers: list[int]) -> bool:
    """It stays, goes up by one, or starts again."""
    values = np.array(numbers, float)
    return bool((np.isin(np.diff(values), (0, 1)) | (values[1:] == values.min())).mean() > 0.97)


def start_with_counter(rows: list[Any]) -> bool:
    firsts = [row[0] for row in rows[:ROWS_SEEN] if isinstance(row, list) and len(row) > 1 and type(row[0]) is int]
    return len(firsts) >= 32 and len(set(firsts)) > 2 and is_counter(firsts)
