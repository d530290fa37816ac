"""Every list of expert ids in a nested value, with the place where it was found."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from moesim.trace.importers.nested.values import check_size
from moesim.trace.importers.roles import by_role, is_decode, role_of

EACH = "[*]"  # in a path, the items of a list
NUMBER, PHASE = "<n>", "<phase>"  # and what differs among an object's keys
_PHASE_WORD = re.compile(r"(?i)(?<![a-z])(?:(prefill|prompt)|decode|generation|generated|gen|output)(?![a-z])")
_WEIGHTS = re.compile(r"(?i)weight|prob|score|gate|^w$")

KeyPath = tuple[str, ...]  # the fields and levels from the top to a list of ids


class Label(NamedTuple):
    """A field such as `"layer": 3`, which holds for all that lies beside and under it."""

    role: str  # request, token, phase or layer
    level: int  # how many levels lie above the object that gave it
    value: Any  # of a phase, 0 for a prompt and 1 for decode


class Leaf(NamedTuple):
    """The experts of one token in one layer, or one of those experts."""

    place: tuple[int, ...]  # along each level
    labels: tuple[Label, ...]
    ids: Any  # a list, or one id
    weights: Any


def is_level(step: str) -> bool:
    return step == EACH or NUMBER in step


def name_of(path: KeyPath) -> str:
    """That of the innermost field."""
    return next((step for step in reversed(path) if step not in (EACH, NUMBER, PHASE) and step[:1] != "["), "")


def phase_of(path: KeyPath, leaves: list[Leaf]) -> int | None:
    """0 if a path's fields say that it has only prompts, and 1 if only decode tokens."""
    if PHASE in "".join(path):
        said = {label.value for leaf in leaves for label in leaf.labels if label.role == "phase"}
    else:
        said = {int(not word[1]) for word in map(_PHASE_WORD.search, path) if word}
    return said.pop() if len(said) == 1 else None


def find_leaves(value: Any, columns: Mapping[str, str]) -> dict[KeyPath, list[Leaf]]:
    found = defaultdict[KeyPath, list[Leaf]](list)

    @cache
    def roles(fields: tuple[str, ...]) -> dict[str, str]:
        have = by_role(fields, columns)
        if "weights" not in have and "weights" not in columns and (name := next(filter(_WEIGHTS.search, fields), "")):
            have["weights"] = name
        return have

    def walk(node: Any, path: KeyPath, place: tuple[int, ...], labels: tuple[Label, ...], weights: Any) -> None:
        if chosen := _chosen(node):
            found[path].append(Leaf(place, labels, chosen[0], chosen[1] or weights))
            check_size(lists=len(found[path]))
        elif isinstance(node, list):
            is_tuple = any(isinstance(item, int | float | str) for item in node[:4])
            for index, item in enumerate(node[:8] if is_tuple else node):
                if is_tuple:
                    walk(item, (*path, f"[{index}]"), place, labels, None)
                else:
                    walk(item, (*path, EACH), (*place, index), labels, _item(weights, index))
        elif isinstance(node, dict):
            inner = [name for name, item in node.items() if isinstance(item, list | dict)]
            own = roles(tuple(name for name, item in node.items() if isinstance(item, int | str)))
            labels += tuple(
                _label(role, len(place), own[role], node[own[role]])
                for role in ("request", "phase", "token", "layer")
                if role in own
            )
            beside = node.get(roles(tuple(node)).get("weights"))
            if "experts" in own and type(node[own["experts"]]) is int and "count" not in own and place:
                found[*path, own["experts"]].append(Leaf(place, labels, node[own["experts"]], beside))
            for name, step, number in _steps(tuple(inner)):
                phase = (Label("phase", len(place), number),) if PHASE in step else ()
                deeper = (*place, number) if NUMBER in step else place
                walk(node[name], (*path, step), deeper, labels + phase, _item(weights, name) or beside)

    walk(value, (), (), (), None)
    return found


def _label(role: str, level: int, name: str, value: Any) -> Label:
    return Label(role, level, int(is_decode(name, value) is not False) if role == "phase" else value)


def _chosen(node: Any) -> tuple[list[int], list[float] | None] | None:
    """Ids alone, as [id, weight] pairs, or as {id: weight}."""
    if isinstance(node, list) and node:
        kinds = set(map(type, node))
        if kinds == {int}:
            return node, None
        if kinds == {str} and all(item.isdecimal() and len(item) < 6 for item in node):
            return list(map(int, node)), None
        if kinds == {float} and all(item.is_integer() for item in node) and max(node) > 1:
            return list(map(int, node)), None
        if kinds == {dict} and all(list(map(type, item.values())) == [int, float] for item in node):
            node, kinds = [list(item.values()) for item in node if role_of(next(iter(item))) in ("", "experts")], {list}
        if node and kinds == {list} and all(list(map(type, item)) == [int, float] for item in node):
            return [item[0] for item in node], [item[1] for item in node]
    if isinstance(node, dict) and node and all(n.isdecimal() and type(w) is float for n, w in node.items()):
        return list(map(int, node)), list(node.values())
    return None


def _item(weights: Any, index: int | str) -> Any:
    """Weights beside the ids are nested as they are."""
    if isinstance(weights, dict):
        return weights.get(index)
    return weights[index] if isinstance(weights, list) and isinstance(index, int) and index < len(weights) else None


@cache
def _steps(names: tuple[str, ...]) -> list[tuple[str, str, int]]:
    """Each key, its step in a path, and its number. Keys that differ only by a number or a phase share a step."""
    steps = []
    for name in names:
        if number := re.search(r"[0-9]{1,9}", name):
            steps.append((name, name[: number.start()] + NUMBER + name[number.end() :], int(number[0])))
        elif word := _PHASE_WORD.search(name):
            steps.append((name, name[: word.start()] + PHASE + name[word.end() :], int(not word[1])))
        else:
            steps.append((name, name, 0))
    shared = Counter(step for _, step, _ in steps)
    steps = [(name, step if shared[step] > 1 or step == NUMBER else name, number) for name, step, number in steps]
    return sorted(steps, key=lambda each: each[2] if PHASE in each[1] else 0)
