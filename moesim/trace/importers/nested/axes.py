"""Which level of a nested dump runs over requests, which over tokens and which over layers."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from moesim.errors import InputError, suggest
from moesim.trace.importers.dump import Refusal
from moesim.trace.importers.evidence import DEEPEST, leads
from moesim.trace.importers.nested.leaves import EACH, KeyPath, Label, Leaf, is_level
from moesim.trace.trace import MAX_LAYERS

AXES = ("request", "token", "layer", "slot")
LABELLED = "labelled"  # a level of objects that say themselves what they are
_HINTS = {
    "layer": r"layer|block|blk|^l\W?<n>",
    "token": r"token|step|position|^(t|tok|pos)[\W_]?<n>",
    "request": r"(request|req|prompt|seq|sequence|sample|conversation)(s$|[\W_]?<n>)",
}


class NoLayers(InputError):
    """Nothing that runs over layers was found."""


def given_roles(axes: Sequence[str], leaves: list[Leaf]) -> tuple[list[str], list[Leaf]]:
    """`--axes` names every level. If it names the lists of ids too, and not as slots, each id stands alone."""
    for name in set(axes) - set(AXES):
        raise InputError(f"--axes: '{name}' is not an axis. {suggest(name, AXES)}")
    roles, depth = list(axes[:-1] if axes[-1] == "slot" else axes), len(leaves[0].place)
    if len(axes) == len(roles) == depth + 1 and isinstance(leaves[0].ids, list):
        leaves = [Leaf((*c.place, index), c.labels, [each], None) for c in leaves for index, each in enumerate(c.ids)]
    if len(roles) != len(leaves[0].place) or roles.count("layer") > 1 or "slot" in roles:
        cause = f"--axes must name the {depth} levels above the lists of ids, with one layer at most."
        raise Refusal(cause, {"axes": ()})
    return roles, leaves


def find_roles(path: KeyPath, leaves: list[Leaf], layers: set[int], by_token: bool, notes: list[str]) -> list[str]:
    """A role for each level. `layers` are the counts of layers that the model or the metadata allow.

    With `by_token`, the outer level is expected to be the tokens, as in a file's lines or the result of `--select`.
    """
    steps = [(path[index - 1] if index else "", step) for index, step in enumerate(path) if is_level(step)]
    steps = steps[: len(leaves[0].place)]
    places = np.array([leaf.place for leaf in leaves]).reshape(len(leaves), len(steps))
    sizes = [len(np.unique(column)) for column in places.T]
    labels, roles = leaves[0].labels, _named_roles(steps, leaves[0])
    labelled = {label.role for label in labels}
    open_levels = [level for level, role in enumerate(roles) if not role]
    named = [level for level, role in enumerate(roles) if role == "layer"]
    for level in named if "layer" in labelled else named[1:]:  # as in layers: {"0": [...]}, one is named twice
        roles[level] = ""
    if not named and "layer" not in labelled:
        has_tokens = "token" in roles or "token" in labelled
        if not open_levels or (len(steps) == 1 and not has_tokens):
            raise NoLayers("nothing in it names or lists the layers.")
        several = [level for level in open_levels if sizes[level] > 1]
        choices = several if len(several) > (not has_tokens) else open_levels
        keyed = [level for level in choices if steps[level][1] != EACH]
        if len(choices) > 1:
            choices = _layer_levels(choices, sizes, leaves, layers, keyed, by_token)
        if len(choices) > 1:
            likeliest = sorted(choices, key=lambda level: (level not in keyed, sizes[level]))
            orders = ([*roles[:level], "layer", *roles[level + 1 :]] for level in likeliest)
            raise Refusal(
                f"its levels have {' and '.join(f'{sizes[level]:,}' for level in choices)} items, and neither names "
                "nor routing show which are the layers. Say so with --axes, from the outermost level in.",
                *({"axes": _as_axes(_completed(order, places, labels), labels)} for order in orders),
            )
        roles[choices[0]] = "layer"
    roles = _completed(roles, places, labels)
    if open_levels:
        notes.append(f"Its levels were read as {','.join(_as_axes(roles, labels))}. If they are not, give --axes.")
    return roles


def _named_roles(steps: list[tuple[str, str]], leaf: Leaf) -> list[str]:
    """What the field above each level and the level's own keys say that it is. Empty where they say nothing."""
    roles = []
    for level, (field, step) in enumerate(steps):
        own = {label.role for label in leaf.labels if label.level == level + 1}
        hinted = (role for name in (step, field) for role, hint in _HINTS.items() if re.search(hint, name, re.I))
        one_id = level == len(steps) - 1 and not isinstance(leaf.ids, list)
        roles.append(LABELLED if own - {"phase"} or one_id else next(hinted, ""))
    return roles


def swapped(roles: list[str], labels: tuple[Label, ...]) -> list[tuple[str, ...]]:
    """The axes with tokens and layers changed over, and as they are."""
    axes = _as_axes(roles, labels)
    return [tuple({"layer": "token", "token": "layer"}.get(axis, axis) for axis in axes), axes]


def _layer_levels(
    choices: list[int], sizes: list[int], leaves: list[Leaf], layers: set[int], keyed: list[int], by_token: bool
) -> list[int]:
    """Narrow down the levels that may be the layers, by ever weaker evidence."""
    choices = [level for level in choices if sizes[level] <= MAX_LAYERS] or choices
    choices = [level for level in choices if sizes[level] in layers] or choices
    even = [level for level in choices if len(set(Counter(leaf.place[level] for leaf in leaves).values())) == 1]
    choices = even or choices  # layers have the same tokens, where requests have their own
    shares = {level: _shares(leaves, level) for level in choices}
    choices = [level for level in choices if not any(leads(shares[level], other) for other in shares.values())]
    choices = [level for level in choices if sizes[level] <= DEEPEST] or choices
    if len(choices) == 2 and sizes[choices[0]] != sizes[choices[1]]:
        shorter = min(choices, key=sizes.__getitem__)
        if keyed == [shorter] or (by_token and not keyed and shorter == choices[1]):
            return [shorter]
    return choices


def _shares(leaves: list[Leaf], level: int) -> np.ndarray:
    """What some leaves share with the next along a level."""
    chosen = {leaf.place: leaf.ids for leaf in leaves if isinstance(leaf.ids, list) and max(leaf.ids) > 0}
    shares = []
    for place in list(chosen)[:: max(1, len(chosen) // 8192)]:
        if other := chosen.get((*place[:level], place[level] + 1, *place[level + 1 :])):
            shares.append(len(set(other) & set(chosen[place])) / len(other))
    return np.array(shares)


def _completed(roles: list[str], places: np.ndarray, labels: tuple[Label, ...]) -> list[str]:
    """Levels that are still open are tokens, unless they lie outside the tokens and mostly hold several."""
    roles = roles.copy()
    for level in reversed(range(len(roles))):
        if not roles[level]:
            inner = [each for each in range(level + 1, len(roles)) if roles[each] == "token"]
            counts = Counter(
                row[: level + 1] for row in set(map(tuple, places[:, [*range(level + 1), *inner]].tolist()))
            )
            labelled = any(label.role == "token" and label.level > level + 1 for label in labels)
            named = any(label.role == "token" and label.level == level + 1 for label in labels)
            several = labelled or np.median(list(counts.values())) > 1
            roles[level] = "request" if several and not named else "token"
    return roles


def _as_axes(roles: list[str], labels: tuple[Label, ...]) -> tuple[str, ...]:
    own = {label.level - 1: label.role for label in labels if label.role != "phase"}
    return tuple(own.get(level, "token") if role == LABELLED else role for level, role in enumerate(roles))
