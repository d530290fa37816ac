"""Expressions that may make a refused dump readable. Each is tried before a user sees it."""

import json
import re
from collections import Counter
from itertools import permutations
from typing import Any

from moesim.trace.importers.dump import Mend, Options
from moesim.trace.importers.evidence import ROWS_SEEN, is_counter
from moesim.trace.importers.nested.leaves import EACH, NUMBER, PHASE, KeyPath, is_level, name_of
from moesim.trace.importers.nested.values import selected
from moesim.trace.importers.roles import role_of


def shown(path: KeyPath) -> str:
    """As JMESPath."""
    steps = (
        step if step[:1] == "[" else f".{'*' if NUMBER in step or PHASE in step else _field(step)}" for step in path
    )
    return "".join(steps).removeprefix(".") or "@"


def for_paths(paths: list[KeyPath], options: Options) -> list[Mend]:
    """One way to choose each of several paths, and one to take them all if they differ only by a name."""
    fork = 0
    while all(len(path) > fork for path in paths) and len({path[fork] for path in paths}) == 1:
        fork += 1
    mends = []
    if len({path[fork + 1 :] for path in paths}) == 1 and not any(map(is_level, paths[0][:fork])):
        every = _then(options, shown((*paths[0][:fork], NUMBER)))
        mends += [every] * (len(paths) > 2 or not any(re.search("(?i)expert", name_of(path)) for path in paths))
    for path in paths[:4]:
        if any(map(is_level, path[:fork])) and sum(name_of(each) == name_of(path) for each in paths) == 1:
            mends.append({"columns": {**options.columns, "experts": name_of(path)}})  # it keeps the labels above
        else:
            mends.append(_then(options, shown(path[: fork + 1])))
    return mends


def for_rows(value: Any, path: KeyPath | None, options: Options) -> list[Mend]:
    """Names for the parts of rows, which are lists, or objects with unknown names. Layers and tokens are counters."""
    path = _longest_list(value) if path is None else path
    each_row, columns = _columns(value, path)
    experts, counters = _experts_and_counters(columns, name_of(path))
    orders = [order for count in (3, 2, 1) for order in permutations(counters, count)]
    mends = []
    for order in (each for each in orders if len(each) >= len(counters) - 1):
        roles = dict(zip(("layer", "token", "request"), order, strict=False))
        misnamed = any(role_of(str(name)) not in ("", role) for role, name in roles.items())
        if not misnamed and (len(order) < 3 or len(set(columns[order[2]])) <= len(set(columns[order[1]]))):
            fields = ", ".join(f"{role}: {_field(name)}" for role, name in roles.items())
            mends.append(_then(options, f"{each_row}.{{{fields}, experts: {experts}}}"))
    return mends


def _columns(value: Any, path: KeyPath) -> tuple[str, dict[Any, list[Any]]]:
    """The expression for the rows of a path's innermost list, and their cells by name or by place."""
    above = path[: max((index + 1 for index, step in enumerate(path) if step == EACH), default=0)]
    if not above or any(PHASE in step for step in above):
        return "", {}
    rows = selected(value, shown(above) + "[]" * (sum(map(is_level, above)) - 1))
    rows = [row for row in (rows or [])[:ROWS_SEEN] if isinstance(row, list | dict) and row]
    if len(rows) < 4:
        return "", {}
    rows = [row for row in rows if type(row) is type(rows[-1])]
    each_row, (usual, count) = shown(above), Counter(map(len, rows)).most_common(1)[0]
    if isinstance(rows[-1], list) and any(len(row) < usual for row in rows) and count > 0.9 * len(rows):  # as in a log
        each_row, rows = f"{each_row[:-3]}[?length(@) == `{usual}`]", [row for row in rows if len(row) == usual]
    names = list(rows[-1]) if isinstance(rows[-1], dict) else list(range(min(map(len, rows))))
    rows = [row for row in rows if isinstance(row, list) or row.keys() >= set(names)]
    return each_row, {name: [row[name] for row in rows] for name in names[:200]}


def _experts_and_counters(columns: dict[Any, list[Any]], likeliest: str) -> tuple[str, list[Any]]:
    """The expression for a row's ids, and up to three columns that may number its layer, token and request."""
    whole = [name for name, cells in columns.items() if all(type(cell) is int for cell in cells)]
    texts = [name for name, cells in columns.items() if all(isinstance(cell, str) for cell in cells)]
    counters = [name for name in whole if is_counter(columns[name])]
    lists = [name for name, cells in columns.items() if isinstance(cells[0], list) and type([*cells[0], 0.0][0]) is int]
    others = [name for name in whole if name not in counters and len(set(columns[name])) > 1]
    if lists:
        experts = _field(likeliest if likeliest in lists else max(lists, key=lambda name: len(columns[name][0])))
        counters += others + [name for name in texts if re.search("[0-9]", columns[name][0])]
    elif len(others) > 1 and isinstance(others[0], int) and others == list(columns)[-len(others) :]:
        experts = f"@[{others[0]}:]"
    elif others:
        experts = _field(others[0]) if len(others) == 1 else f"[{', '.join(map(_field, others))}]"
    else:
        return "", []
    return experts, [name for name in counters if len(set(columns[name])) > 1][:3]


def _longest_list(value: Any, path: KeyPath = ()) -> KeyPath:
    if isinstance(value, dict) and value:
        name = max(value, key=lambda name: len(value[name]) if isinstance(value[name], list | dict) else 0)
        return _longest_list(value[name], (*path, name))
    return (*path, EACH) if isinstance(value, list) else ()


def _field(name: str | int) -> str:
    if isinstance(name, int):
        return f"@[{name}]"
    return name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) else json.dumps(name)


def _then(options: Options, expression: str) -> Mend:
    return {"select": f"{options.select} | {expression}" if options.select else expression}
