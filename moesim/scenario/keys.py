"""Dotted keys into a scenario as written, and the paths in it."""

import os
from pathlib import Path
from typing import Any

from moesim import units
from moesim.errors import InputError
from moesim.policies.registry import DEFAULTS, find, is_object_name, names, options_of
from moesim.scenario.document import Place, parse_document

_FILES = {
    ("trace",),
    ("trace", "file"),
    ("trace", "like"),
    ("trace", "synthetic", "like"),
    ("profile",),
    ("presets",),
    ("workload", "arrivals"),
    ("workload", "arrivals", "file"),
}
_USUAL = {("hardware", part) for part in ("pcie", "nvlink", "host")}  # what a GPU brings, unless they are written
_FILES_IF_PRESENT = {("model",), ("model", "preset")}


def parse_overrides(settings: list[str]) -> dict[str, Any]:
    """From `KEY=VALUE` texts, whose values are YAML."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise InputError(f"--set {setting}: write a key, '=' and a value, such as budget.experts=50%.")
        overrides[key.strip()] = parse_document(value, f"--set {key}").value
    return overrides


def split_key(key: str, written: dict[str, Any]) -> Place:
    """The parts of a dotted key. A policy's label may have dots in it, and so do the keys of the sweep."""
    section, _, rest = key.partition(".")
    if section == "sweep" and rest:
        return (section, rest)
    if section == "policies":
        for label in sorted(written["policies"], key=len, reverse=True):
            if f"{rest}.".startswith(f"{label}."):
                return (section, label, *filter(None, rest[len(label) :].split(".")))
    return tuple(key.split("."))


def matching(place: Place, written: dict[str, Any]) -> list[Place]:
    """The places that a key stands for. `policies.*` is every label; before an option, those that have the option."""
    if place[0] != "policies" or len(place) < 2 or place[1] in written["policies"]:
        return [place]
    if place[1] != "*":
        raise InputError(f"There is no policy labelled '{place[1]}'.")
    labels = [label for label, policy in written["policies"].items() if len(place) != 4 or _has(policy, *place[2:])]
    if not labels:
        raise InputError("No policy of this scenario has that option. `moesim policies` lists them.")
    return [("policies", label, *place[2:]) for label in labels]


def _has(policy: Any, kind: Any, option: Any) -> bool:
    choice = policy.get(kind) if isinstance(policy, dict) else None
    name = choice.get("name") if isinstance(choice, dict) else choice
    known = kind in DEFAULTS and isinstance(name, str) and (is_object_name(name) or name in names(kind))
    return known and option in options_of(find(kind, str(name))).model_fields


def with_key(tree: Any, place: Place, value: Any, depth: int = 0) -> Any:
    """A copy of `tree` with `value` at `place`. Going inside a name or a length keeps what it stands for."""
    if depth == len(place):
        return value
    part = str(place[depth])
    if isinstance(tree, list):
        if not part.isdecimal() or int(part) >= len(tree):
            raise InputError(f"'{part}' is not a place in this list. Count from 0 to {len(tree) - 1}.")
        return [with_key(each, place, value, depth + 1) if at == int(part) else each for at, each in enumerate(tree)]
    if isinstance(tree, str):
        short_for = "name" if place[0] in ("policies", "servers") else "file" if place[:depth] in _FILES else "preset"
        tree = {"rate" if _is_quantity(tree) else short_for: tree}
    if isinstance(tree, int) and part in ("min", "max"):
        tree = {"min": tree, "max": tree}
    if tree is None and place[:depth] in _USUAL:
        tree = {"usual": True}
    tree = tree if isinstance(tree, dict) else {}
    return tree | {part: with_key(tree.get(part), place, value, depth + 1)}


def absolute_paths(value: Any, place: Place, *folders: Path) -> Any:
    """`value`, which stands at `place`, with each path in it taken from the first of `folders` that has it."""
    if isinstance(value, dict):
        return {key: absolute_paths(each, (*place, key), *folders) for key, each in value.items()}
    if place == ("servers",) and isinstance(value, list):
        return [absolute_paths(each, (*place, index), *folders) for index, each in enumerate(value)]
    if place[:1] == ("sweep",) and len(place) == 2 and isinstance(value, list):
        return value  # shown in the results as written; made absolute at each point
    if not isinstance(value, str) or _is_quantity(value) or value == "synthetic" or "\0" in value:
        return value
    if is_object_name(value):
        return value
    is_placement = place[0] in ("policies", "servers") and "placement" in place and value.lower().endswith(".json")
    if place not in _FILES and place not in _FILES_IF_PRESENT and not is_placement:
        return value
    paths = [os.path.normpath(folder / os.path.expanduser(value.replace("\\", "/"))) for folder in folders]  # noqa: PTH111
    return next(filter(os.path.exists, paths), value if place in _FILES_IF_PRESENT else paths[-1])


def with_absolute_changes(written: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With the paths in the sweep and in each policy's `set` made absolute too."""

    def changed(key: str, value: Any) -> Any:
        return absolute_paths(value, split_key(key, written), folder)

    sweep = {key: [changed(key, value) for value in values] for key, values in written["sweep"].items()}
    policies = {
        label: policy | {"set": {key: changed(key, value) for key, value in policy["set"].items()}}
        for label, policy in written["policies"].items()
        if policy.get("set")
    }
    return written | {"sweep": sweep, "policies": written["policies"] | policies}


def _is_quantity(text: str) -> bool:
    return text.replace(" ", "").endswith(("%", *units.FREQUENCIES))
