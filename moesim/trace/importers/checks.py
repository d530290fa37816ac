"""The ways a capture goes wrong. What is certainly not routing is dropped, and what may be lost routing is refused."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from moesim.errors import InputError, located
from moesim.trace import statistics
from moesim.trace.arrays import Part
from moesim.trace.importers.dump import Dump, Options, Refusal, Shape
from moesim.trace.trace import MAX_EXPERTS, NO_EXPERT, Trace, check_ids, check_like_first, check_shape

WARM_UP_TOKENS = 256  # in a row and routed alike in every layer, which text never is
_TOP_1_EVIDENCE = 16  # zeros in a row. With top-1, fewer may be a real choice of expert 0


@dataclass
class Survey:
    """What a first pass over the dump finds."""

    tokens: int = 0
    largest: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int))  # [all layers, slots] the largest id
    peak: str = ""  # where the largest id of all first comes
    repeats: list[tuple[int, int]] = field(default_factory=list)  # the spans of tokens that look like warm-up

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Survey":
        survey, last, run_start, request, first = cls(), None, 0, -1, 0
        for part in parts:
            ids, request, first = part.ids, request + part.opens, survey.tokens if part.opens else first
            if last is None:
                check_shape(len(ids), ids.shape[1], ids.shape[2], 1)
                last, survey.largest = ids[:1], np.full(ids.shape[1:], NO_EXPERT)
            with located(f"request {request}"):
                check_like_first(ids, last.shape[1:])
                if ids.min() < NO_EXPERT or ids.max() >= MAX_EXPERTS:
                    raise InputError(f"ids run from {ids.min()} to {ids.max()}, which are not experts. Capture again.")
            if (largest := ids.max(axis=0).astype(int)).max() > survey.largest.max():
                token, layer, _ = np.unravel_index(ids.argmax(), ids.shape)
                survey.peak = f"request {request}, token {survey.tokens - first + token}, layer {layer}"
            survey.largest = np.maximum(survey.largest, largest)
            changes = survey.tokens + np.flatnonzero((ids != np.concatenate([last, ids[:-1]])).any(axis=(1, 2)))
            run_start = survey._note_runs(np.append(run_start, changes))
            survey.tokens, last = survey.tokens + len(ids), ids[-1:]
        if last is None:
            raise InputError("it holds no tokens. Record while requests are running.")
        survey._note_runs(np.array([run_start, survey.tokens]))
        return survey

    @property
    def blank(self) -> np.ndarray:
        """`[all layers]`: whether a layer was never filled in."""
        zeros_tell = self.tokens >= _TOP_1_EVIDENCE or np.count_nonzero(self.largest.max(axis=0) >= 0) > 1
        return self.largest.max(axis=1) < (1 if zeros_tell else 0)

    def _note_runs(self, edges: np.ndarray) -> int:
        self.repeats += [(edges[run], edges[run + 1]) for run in np.flatnonzero(np.diff(edges) >= WARM_UP_TOKENS)]
        return edges[-1]


def routed_layers(blank: np.ndarray, numbers: Sequence[int] | None, model: Shape | None) -> np.ndarray:
    """The places of the MoE layers among the dump's, which must be ones that the model, or some model, could have."""
    routed = np.flatnonzero(~blank)
    if not len(routed):
        raise InputError("every id is zero or −1, so nothing was captured. Check that this server's kernels record it.")
    numbers = np.array(numbers or range(len(blank))).tolist()
    have = [numbers[place] for place in routed]
    if model:
        counted = (model.moe_layer_ids, range(model.layers)) if not blank.any() else (model.moe_layer_ids,)
        if any(have == [layer + base for layer in layers] for layers in counted for base in {0, min(numbers[0], 1)}):
            return routed
        raise Refusal(
            f"the layers are misaligned: {_span(have)} hold routing, but {model.name} routes in "
            f"{_span(model.moe_layer_ids)}. Check --model, and that every pipeline stage was captured.",
            {"model": None},
        )
    steps = np.diff(have)
    if len(set(steps)) > 1 or numbers[-1] - have[-1] >= steps.max(initial=1):
        raise InputError(
            f"the layers are misaligned: of {_span(numbers)}, {_span(have)} hold routing. Capture every layer, "
            "or add --model if the others are dense."
        )
    return routed


def filled_runs(part: Part, start: int, keep: np.ndarray, drop_unfilled: bool) -> Iterator[slice]:
    """The runs of tokens to write, among those marked in `keep`. The part is from token `start` of its request."""
    ids = part.ids
    top = np.ascontiguousarray(ids.transpose(2, 0, 1)).max(axis=0)  # [tokens, layers]
    unfilled = top == NO_EXPERT
    if ids.shape[1] > 1:  # llama.cpp runs its last layer only where logits are needed
        unfilled[: part.prompt_tokens, -1] = False
    if ids.shape[2] > 1 and (top == 0).any():
        unfilled |= ~ids.any(axis=2)
    elif ids.shape[1] >= _TOP_1_EVIDENCE:
        unfilled |= ~top.any(axis=1, keepdims=True)
    unfilled &= keep[:, None]
    if unfilled.any() and not drop_unfilled:
        token, layer = np.argwhere(unfilled)[0]
        state = "is missing or −1" if top[token, layer] else f"is all zeros, {ids[token, layer].tolist()}"
        raise Refusal(
            f"token {start + token}, layer {layer} {state}: it was never filled in. A cached prefix, a file cut short "
            "and misaligned layers do this. Capture again, or add --drop-unfilled to leave such tokens out.",
            {"drop_unfilled": True},
        )
    edges = np.flatnonzero(np.diff(keep & ~unfilled.any(axis=1), prepend=False, append=False))
    for first, end in edges.reshape(-1, 2).tolist():
        check_ids(ids[first:end], MAX_EXPERTS, start + first)
        yield slice(first, end)


def check_experts(survey: Survey, top_k: int, dump: Dump, options: Options) -> None:
    """Against the count that the model, the user or the dump gives."""
    model, largest = options.model, survey.largest.max()
    experts = model.experts if model else options.experts or dump.experts
    reach = f"ids reach {largest} at {survey.peak}"
    if not model and options.experts and largest >= options.experts:
        raise Refusal(f"{reach}, and count from 0, so --experts {experts} is too few.", {"experts": None})
    if experts and largest >= experts:
        raise InputError(
            f"{reach}, but a layer has {experts} experts. If they are physical ids, which count replicas, "
            "add --expert-map with the server's physical_to_logical_map. Otherwise check --model, "
            "and that experts count from 0."
        )
    if model and (top_k > model.top_k or dump.experts not in (None, model.experts)):
        raise InputError(
            f"it takes {top_k} of {dump.experts or largest + 1} experts, but {model.name} takes "
            f"{model.top_k} of {model.experts}. Check --model, and record with shared experts not fused."
        )


def sanity_warnings(trace: Trace) -> list[str]:
    """What is possible but unlikely in real routing."""
    ids = statistics.sample(trace, 2**22).ids
    counts = statistics.loads(ids, trace.experts)
    mean, notes = counts.mean(), []
    variance = mean * (1 - trace.top_k / trace.experts)  # of an expert's load, if every choice were a fair draw
    if mean >= 10 and counts.size >= 16 and counts.var(axis=1).mean() < 1.5 * variance:
        notes.append(
            "Suspiciously uniform routing: the loads are as even as dice, and a trained router's never are. "
            "Check for dummy weights, or a server flag that simulates or forces balanced routing."
        )
    if trace.top_k == trace.experts > 2:
        notes.append("Suspicious: tokens take every expert. If the table counts tokens, add --column count=NAME.")
    if counts.sum() >= 20 * trace.experts and trace.layers > 1 and not counts[:, 0].any():
        notes.append("Suspicious: no layer ever chooses expert 0. If the dump counts experts from 1, subtract 1.")
    if trace.layers > 1 and len(ids) >= _TOP_1_EVIDENCE and trace.top_k < trace.experts:
        alike = np.flatnonzero((ids[:, 1:] == ids[:, :-1]).all(axis=(0, 2)))
        if len(alike):
            notes.append(f"Suspicious: layers {alike[0]} and {alike[0] + 1} always agree. Check for a reused buffer.")
    return notes


def _span(layers: Sequence[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layers {', '.join(map(str, layers[:70]))}"
