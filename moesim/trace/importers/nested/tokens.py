"""Putting the leaves of a nested dump together as tokens, and the tokens as requests."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from moesim.errors import InputError
from moesim.trace.arrays import Part
from moesim.trace.importers.forward_passes import requests_of
from moesim.trace.importers.nested.leaves import Leaf
from moesim.trace.importers.roles import as_shares, layer_number
from moesim.trace.trace import MAX_EXPERTS, MAX_LAYERS, NO_EXPERT, check_shape


@dataclass
class _Token:
    number: Any  # what the dump calls it, or its pass
    decode: int | None
    step: Any  # equal for the tokens of one pass
    ids: dict[int, list[int]] = field(default_factory=dict)  # by layer, as are the weights
    weights: dict[int, Any] = field(default_factory=dict)


def requests_in(leaves: list[Leaf], roles: list[str], notes: list[str]) -> tuple[list[Part], list[int]]:
    """The requests, and the numbers of the layers."""
    requests = _tokens(leaves, roles)
    layers = list(dict.fromkeys(layer for tokens in requests for token in tokens for layer in token.ids))
    # A log that only names layers gives them as they ran, whatever numbers it has for them.
    logged = "layer" not in roles and "token" not in roles and requests[0][0].number is None
    as_run = logged and layers != sorted(layers, key=str) and all(list(t.ids) == layers for t in requests[0][:-1])
    order = layers if as_run else sorted(layers)
    requests = [run for tokens in _without_copies(requests, notes) for run in _split(tokens)]
    requests = _without_unions(requests, notes)
    top_k = max(len(ids) for tokens in requests for token in tokens for ids in token.ids.values())
    check_shape(tokens := sum(map(len, requests)), len(layers), top_k, 1)
    if tokens * len(layers) > 16 * len(leaves) + 2**16:
        raise InputError("most tokens lack most layers. Check which level is which, and give them with --axes.")
    if any(token.decode is not None for token in requests[0]):
        parts = [_part(tokens, order, top_k) for tokens in requests]
    else:
        steps = ([list(step) for _, step in groupby(tokens, lambda token: token.step)] for tokens in requests)
        passes = [_part(step, order, top_k, not index) for each in steps for index, step in enumerate(each)]
        parts = passes if len(passes) == len(requests) else requests_of(passes, notes)
    return parts, sorted(layers)


def _tokens(leaves: list[Leaf], roles: list[str]) -> list[list[_Token]]:
    """Each request's tokens as they first appear.

    A *record* is one layer of a token, or of a pass. Where a record that has ended comes again, it is another token's.
    """
    requests: dict[Any, dict[Any, _Token]] = {}
    times_begun = Counter[Any]()  # by record
    first_row = first_id = last_record = last_name = None  # of the latest record to begin, and of the leaf before
    in_passes = _is_in_passes(leaves[0], roles)
    for leaf in leaves:
        said = _said_of(leaf, roles)
        layer, decode = _layer(said["layer"][0] if said["layer"] else 0), said["phase"][-1] if said["phase"] else None
        request, name = tuple(said["request"]), (decode, *said["token"])  # in a pass, the name ends with the row
        record, one_id = (request, name[:-1] if in_passes else name, layer), not isinstance(leaf.ids, list)
        next_slot = one_id and name == last_name and (leaf.ids != first_id or bool(said["token"]))
        next_row = in_passes and name[-1] != first_row
        if record != last_record or not (next_slot or next_row):
            times_begun[record] += 1
            first_row, first_id = name[-1], leaf.ids
        last_record, last_name, again = record, name, times_begun[record]
        tokens = requests.setdefault(request, {})
        if (token := tokens.get((name, again))) is None:
            number = said["token"][0] if len(said["token"]) > in_passes else None
            token = tokens[name, again] = _Token(number, decode, (name[:-1], again) if in_passes else None)
        if one_id:
            token.ids.setdefault(layer, []).append(leaf.ids)
            token.weights.setdefault(layer, []).append(leaf.weights)
        else:
            token.ids[layer], token.weights[layer] = leaf.ids, leaf.weights
    return [list(tokens.values()) for tokens in requests.values()]


def _said_of(leaf: Leaf, roles: list[str]) -> dict[str, list[Any]]:
    """By role, what its labels say, and then its place along each level."""
    said: dict[str, list[Any]] = {"request": [], "token": [], "layer": [], "phase": []}
    for label in leaf.labels:
        said[label.role].append(label.value)
    for role, index in zip(roles, leaf.place, strict=True):
        said.get(role, []).append(index)
    return said


def _is_in_passes(leaf: Leaf, roles: list[str]) -> bool:
    """Whether a level lists the tokens of a forward pass: tokens are counted twice, or lie inside their layer."""
    if "token" not in roles:
        return False
    if len(_said_of(leaf, roles)["token"]) > 1:
        return True
    level = roles.index("token") + 1
    named_inside = any(label.role == "layer" and label.level >= level for label in leaf.labels)
    return "layer" not in roles[level:] and not named_inside


@lru_cache(maxsize=MAX_LAYERS)
def _layer(name: int | str) -> int:
    if (number := layer_number(name)) is None:
        raise InputError(f"{str(name)[:60]!r} is not a layer from 0 to {MAX_LAYERS - 1:,}. Check the capture.")
    return number


def _without_copies(requests: list[list[_Token]], notes: list[str]) -> list[list[_Token]]:
    """A hook on each of an expert's matrices logs every choice two or three times."""
    runs = [len(list(run)) for tokens in requests for _, run in groupby(tokens, lambda token: token.ids)]
    if (copies := math.gcd(*runs)) not in (2, 3) or len(runs) < 8 or len(requests[0][0].ids) < 2:
        return requests
    notes.append(f"Every choice is in it {copies} times running, and was kept once.")
    return [tokens[::copies] for tokens in requests]


def _split(tokens: list[_Token]) -> list[list[_Token]]:
    """A request ends where a counter goes back, or a prompt follows decode tokens."""
    numbers = [token.number for token in tokens]
    whole = all(type(number) is int for number in numbers)
    if whole and len({token.decode for token in tokens}) == 1 and len(set(numbers)) == len(numbers) > np.ptp(numbers):
        return [sorted(tokens, key=lambda token: token.number)]
    counts = whole and np.isin(np.diff(numbers), (0, 1)).sum() * 2 >= len(numbers)  # and are not the text's ids
    runs = [[tokens[0]]]
    for before, token in pairwise(tokens):
        back = counts and token.number < before.number and token.decode == before.decode
        if back or (before.decode, token.decode) == (1, 0):
            runs.append([])
        runs[-1].append(token)
    return runs


def _without_unions(requests: list[list[_Token]], notes: list[str]) -> list[list[_Token]]:
    """A cache's log has one long list for a whole prompt, which is no token."""
    widths = [[len(ids) for ids in token.ids.values()] for tokens in requests for token in tokens]
    top_k = min(map(max, widths))
    long = [each for each in widths if set(each) != {top_k}]
    if not long or 4 * len(long) > len(widths) or any(np.median(each) <= top_k for each in long):
        return requests
    notes.append(f"Dropped {len(long):,} passes that list the experts of many tokens. Each begins a request.")
    runs = (groupby(tokens, lambda token: max(map(len, token.ids.values())) == top_k) for tokens in requests)
    return [list(run) for each in runs for is_token, run in each if is_token]


def _part(tokens: list[_Token], layers: list[int], top_k: int, opens: bool = True) -> Part:
    rows = [token.ids.get(layer, []) for token in tokens for layer in layers]
    if any(row and not NO_EXPERT <= min(row) <= max(row) < MAX_EXPERTS for row in rows):
        raise InputError(f"it has ids outside 0 to {MAX_EXPERTS - 1}, which are not experts.")
    shape = (len(tokens), len(layers), top_k)
    ids = np.array([row + [NO_EXPERT] * (top_k - len(row)) for row in rows], np.int16).reshape(shape)
    given = [token.weights.get(layer, []) for token in tokens for layer in layers]
    weights = None
    if all(_are_weights(each, len(row)) for each, row in zip(given, rows, strict=True)):
        weights = as_shares(np.reshape([each + [0] * (top_k - len(each)) for each in given], shape) * (ids >= 0))
    return Part(ids, opens, sum(token.decode == 0 for token in tokens), weights=weights)


def _are_weights(values: Any, count: int) -> bool:
    return (
        isinstance(values, list)
        and len(values) == count
        and all(isinstance(value, int | float) and 0 <= value < 1e30 for value in values)
    )
