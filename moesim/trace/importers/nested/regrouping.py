"""Ids that are grouped otherwise than as a list for each token and layer."""

import math
import re
from itertools import groupby
from typing import Any

import numpy as np

from moesim.trace.importers.evidence import names_twice
from moesim.trace.importers.nested.leaves import EACH, NUMBER, KeyPath, Label, Leaf
from moesim.trace.importers.roles import role_of
from moesim.trace.trace import MAX_TOP_K


def from_columns(value: Any) -> Any:
    """A table that was saved as a list for each column, of which one gives the layer."""
    columns = {name: item for name, item in value.items() if isinstance(item, list)} if isinstance(value, dict) else {}
    for name, cells in columns.items():
        if role_of(name) == "layer" and all(isinstance(c, int | str) for c in cells) and len(set(cells)) < len(cells):
            alike = {name: item for name, item in columns.items() if len(item) == len(cells)}
            return [dict(zip(alike, row, strict=True)) for row in zip(*alike.values(), strict=True)]
    return value


def from_tokens_by_expert(path: KeyPath, leaves: list[Leaf]) -> tuple[KeyPath, list[Leaf]]:
    """Keys such as `expert_7`, each with the tokens that it took in order, become tokens with their experts."""
    if not re.fullmatch(rf"(?i)expert[\W_]?{NUMBER}", path[-1] if path else "") or not all(
        isinstance(leaf.ids, list) and leaf.ids == sorted(set(leaf.ids)) for leaf in leaves
    ):
        return path, leaves
    tokens: dict[tuple[int, ...], Leaf] = {}
    for leaf in leaves:
        for place in ((*leaf.place[:-1], token) for token in leaf.ids):
            tokens.setdefault(place, Leaf(place, leaf.labels, [], None)).ids.append(leaf.place[-1])
    return (*path[:-1], f"token{NUMBER}"), [tokens[place] for place in sorted(tokens)]


def from_pairs(leaves: list[Leaf]) -> list[Leaf]:
    """Lists of [layer, expert] become labelled ids. Such a list counts up through the same layers every time."""
    if not leaves[0].place or any(not isinstance(leaf.ids, list) or len(leaf.ids) != 2 for leaf in leaves):
        return leaves
    lists: dict[tuple[int, ...], list[int]] = {}
    for leaf in leaves:
        lists.setdefault(leaf.place[:-1], []).append(leaf.ids[0])
    first = next(iter(lists.values()))
    alike = sum(each == first for each in lists.values())
    if first != sorted(first) or len(set(first)) < 2 or alike < max(2, len(lists) - 1):
        return leaves
    level = len(leaves[0].place)
    return [Leaf(c.place, (*c.labels, Label("layer", level, c.ids[0])), c.ids[1], None) for c in leaves]


def from_single_ids(leaves: list[Leaf]) -> list[Leaf]:
    """A list of objects that each give one id, and no token or layer of their own, is a list of ids."""
    depth = len(leaves[0].place)
    if depth < 2 or any(isinstance(c.ids, list) or any(each.level == depth for each in c.labels) for c in leaves):
        return leaves
    lists = (list(group) for _, group in groupby(leaves, lambda leaf: (leaf.place[:-1], leaf.labels)))
    return [Leaf(e[0].place[:-1], e[0].labels, [c.ids for c in e], [c.weights for c in e]) for e in lists]


def from_flat_lists(path: KeyPath, leaves: list[Leaf], notes: list[str]) -> tuple[KeyPath, list[Leaf]]:
    """Where long lists mostly name an expert twice, they are several lists end to end: the longest that never do."""
    if not all(isinstance(leaf.ids, list) for leaf in leaves):
        return path, leaves
    lengths = {len(leaf.ids) for leaf in leaves}
    longest = [leaf.ids for leaf in leaves if len(leaf.ids) == max(lengths)][:256]
    if 2 * sum(map(names_twice, longest)) <= len(longest):
        return path, leaves
    common, ids = math.gcd(*lengths), np.array([each for leaf in leaves[:4096] for each in leaf.ids], object)
    for k in (k for k in range(min(common, MAX_TOP_K), 1, -1) if common % k == 0):
        if not any(map(names_twice, ids.reshape(-1, k))):
            notes.append(f"Its lists were split into rows of {k} experts.")
            return (*path, EACH), [row for leaf in leaves for row in _rows(leaf, k)]
    return path, leaves


def _rows(leaf: Leaf, k: int) -> list[Leaf]:
    weights = leaf.weights if isinstance(leaf.weights, list) else []
    starts = enumerate(range(0, len(leaf.ids), k))
    return [Leaf((*leaf.place, row), leaf.labels, leaf.ids[at : at + k], weights[at : at + k]) for row, at in starts]
