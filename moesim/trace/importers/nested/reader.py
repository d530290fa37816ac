"""From a value of any nesting to its tokens or its loads."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from moesim.errors import InputError
from moesim.tables import key
from moesim.trace.arrays import Part
from moesim.trace.importers.dump import START_AGAIN, Dump, Loads, Mend, Options, Refusal, mends_of
from moesim.trace.importers.evidence import looks_transposed, names_twice, start_with_counter
from moesim.trace.importers.nested import axes, regrouping, selects
from moesim.trace.importers.nested.leaves import KeyPath, Leaf, find_leaves, name_of, phase_of
from moesim.trace.importers.nested.tokens import requests_in
from moesim.trace.importers.nested.values import plain, selected, structure
from moesim.trace.importers.roles import stated, stated_experts
from moesim.trace.loads import counts_of
from moesim.trace.trace import MAX_EXPERTS

_ROUTING = re.compile(r"(?i)expert|top.?k|rout|select|chosen|indices")
_COUNTS = re.compile(r"(?i)count|load|hist|freq|usage")
_OTHER = re.compile(r"(?i)pred|prefetch|cache|miss|hit|evict|count|load|hist|freq|shape|mask|token_?ids")


def read_nested(value: Any, options: Options, by_token: bool = False) -> Dump | Loads:
    """With `by_token`, its outer level is likely to be the tokens, as a file's lines are."""
    whole = part = plain(value)
    try:
        if options.select:
            part = selected(whole, options.select)
        return _Reader(regrouping.from_columns(part), options, by_token or bool(options.select)).read(whole)
    except InputError as error:
        shown = f"\nThe file is {structure(whole)[:900]}"
        if part is not whole:
            shown += f"\n--select gives {structure(part)[:900]}"
        mends = mends_of(error) or [START_AGAIN] * bool(options.select)
        raise Refusal(f"{error}{shown}", *mends, ranked=getattr(error, "ranked", False)) from error


@dataclass
class _Reader:
    value: Any
    options: Options
    by_token: bool
    notes: list[str] = field(default_factory=list)

    def read(self, metadata: Any) -> Dump | Loads:
        found, model = find_leaves(self.value, self.options.columns), self.options.model
        paths = _routing_paths(self.value, found, self.options)
        if not self.options.axes and _are_loads(paths[0], found[paths[0]]):
            return Loads(counts_of([leaf.ids for leaf in found[paths[0]]]))
        counts = {model.layers, model.all_layers} if model else {stated(metadata, "layers") or 0}
        parts, layers = self._requests(paths[-1], found[paths[-1]], counts)
        if len(paths) == 2:
            prompts, _ = self._requests(paths[0], found[paths[0]], {len(layers)})
            parts = _joined(prompts, parts, selects.for_paths(paths, self.options))
        experts = stated_experts(metadata, parts)
        return Dump("a nested dump", lambda: iter(parts), layers, experts=experts, notes=self.notes)

    def _requests(self, path: KeyPath, leaves: list[Leaf], counts: set[int]) -> tuple[list[Part], list[int]]:
        """The requests at a path, and the numbers of the layers, of which there may be any of `counts`."""
        if name_of(path):
            self.notes.append(f"Ids were read from {selects.shown(path)}.")
        path, leaves = regrouping.from_tokens_by_expert(path, leaves)
        lists = [leaf for leaf in leaves if isinstance(leaf.ids, list)]  # beside which a lone number is their count
        leaves = lists if len(lists) == len(leaves) - 1 > 0 else regrouping.from_single_ids(leaves)
        if self.options.axes:
            roles, leaves = axes.given_roles(self.options.axes, leaves)
            return requests_in(leaves, roles, self.notes)
        roles, leaves = self._found_roles(path, regrouping.from_pairs(leaves), counts)
        parts, layers = requests_in(leaves, roles, self.notes)
        if "layer" in roles and "token" in roles and looks_transposed(parts[0].ids):
            raise Refusal(
                "its names say which level is the layers, but its routing says the other. Say which with --axes.",
                *({"axes": order} for order in axes.swapped(roles, leaves[0].labels)),
            )
        return parts, layers

    def _found_roles(self, path: KeyPath, leaves: list[Leaf], counts: set[int]) -> tuple[list[str], list[Leaf]]:
        try:
            if not leaves[0].labels and start_with_counter([leaf.ids for leaf in leaves]):
                raise axes.NoLayers("its lists begin with a counter, which is no expert.")
            split, rows = regrouping.from_flat_lists(path, leaves, self.notes)
            return axes.find_roles(split, rows, counts, self.by_token, self.notes), rows
        except axes.NoLayers as error:
            one_layer: Mend = {"axes": ("token",) * len(leaves[0].place) + ("slot",)}
            cause = f"{error} Name its parts with --select, or give --axes if it is all one layer."
            mends = selects.for_rows(self.value, path, self.options) or [one_layer]
            raise Refusal(cause, *mends, ranked=True) from error


def _joined(prompts: list[Part], answers: list[Part], mends: list[Mend]) -> list[Part]:
    """Each prompt, and then its answer."""
    spans = list(pairwise([index for index, part in enumerate(answers) if part.opens] + [len(answers)]))
    if len(spans) != len(prompts):
        raise Refusal(f"its {len(prompts):,} prompts do not pair with its answers. Choose with --select.", *mends)
    parts = []
    for prompt, (first, end) in zip(prompts, spans, strict=True):
        parts.append(replace(prompt, prompt_tokens=len(prompt.ids)))
        parts += (replace(part, opens=False, prompt_tokens=0) for part in answers[first:end])
    return parts


def _routing_paths(value: Any, found: dict[KeyPath, list[Leaf]], options: Options) -> list[KeyPath]:
    """The one place that holds routing, or that of the prompts and that of the answers."""
    paths = sorted(found, key=lambda path: -len(found[path]))
    if wanted := options.columns.get("experts"):
        paths = [path for path in paths if key(name_of(path)) == key(wanted)]
    else:
        paths = [path for path in paths if key(name_of(path)) not in ("inputids", "outputids")]
    paths = [path for path in paths if _may_route(found[path])] or paths
    paths = [path for path in paths if len(found[path]) > 1] or paths
    if not wanted:
        paths = [path for path in paths if not _OTHER.search(name_of(path))] or paths
    phases = {phase_of(path, found[path]): path for path in paths if len(found[path][0].place) > 1}
    if len(paths) == 2 and phases.keys() == {0, 1} and not options.axes:
        return [phases[0], phases[1]]
    if not wanted:
        paths = [path for path in paths if _ROUTING.search(name_of(path))] or paths
    if not paths:
        raise Refusal(
            "it has no lists of whole numbers that could be expert ids. Record the ids that the router returns, "
            "since the top k of its scores may be others. If they are there, "
            "name them with --select or --column ROLE=NAME.",
            *selects.for_rows(value, None, options),
            ranked=True,
        )
    if len(paths) > 1:
        raise Refusal(
            f"several parts may be the routing: {', '.join(map(selects.shown, paths[:6]))}. Choose with --select.",
            *selects.for_paths(paths, options),
        )
    return paths


def _may_route(leaves: list[Leaf]) -> bool:
    """Counts, masks and a text's ids repeat themselves or run too high."""
    rows = [leaf.ids for leaf in leaves[:: max(1, len(leaves) // 64)] if isinstance(leaf.ids, list)]
    return 2 * sum(not names_twice(row) and max(row) < MAX_EXPERTS for row in rows) >= len(rows)


def _are_loads(path: KeyPath, leaves: list[Leaf]) -> bool:
    """A list for each layer, with a count for each expert."""
    named = _COUNTS.search(name_of(path)) and len(leaves[0].place) == 1
    return bool(named) and all(isinstance(leaf.ids, list) for leaf in leaves) and not _may_route(leaves)
