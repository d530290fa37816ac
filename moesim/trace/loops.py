"""Generation that ends by repeating itself. Each round asks for the same experts, which flatters every cache."""

from dataclasses import replace

import numpy as np

from moesim.trace.trace import NO_EXPERT, Trace

MAX_PERIOD = 1024  # tokens
_SHORTEST = 32  # repeated tokens. A round longer than half of this must come twice, and fill half as much again
_NARROWEST = 4  # ids a token. With fewer, chance repeats them
_REAL_WIDTH = 32  # ids a token. With fewer, exact rounds from the first token on are somebody's worked example
# The same words in a new round share 86% of their experts or more, a table's rows 80%, and other words under half.
_ALIKE, _UNLIKE = 0.84, 0.65
_STUCK = 0.9  # one word said over and over


def overlap(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """`[...]`: the share of the experts in `these` `[..., layers, k]` that `those` have in the same layer."""
    found = np.zeros(np.broadcast_shapes(these.shape, those.shape), bool)
    for slot in range(those.shape[-1]):
        found |= these == those[..., slot, None]
    real = these != NO_EXPERT
    return (found & real).sum(axis=(-2, -1)) / real.sum(axis=(-2, -1)).clip(min=1)


def before_loop(ids: np.ndarray, token_ids: np.ndarray | None = None) -> int:
    """How many decode tokens `[tokens, layers, k]` to keep: all, or up to the end of a last loop's first round."""
    tokens = len(ids)
    if tokens <= _SHORTEST:
        return tokens
    periods = np.arange(1, min(tokens // 2, MAX_PERIOD) + 1)
    if token_ids is not None:
        ends = (_text_loop(token_ids, period) for period in periods[token_ids[-1 - periods] == token_ids[-1]])
        return int(min(ends, default=tokens))
    if ids[0].size < _NARROWEST:
        return tokens
    some = ids[-MAX_PERIOD - 4 :, :: max(1, ids[0].size // 32)]  # a few layers of the last tokens rule most periods out
    likeness = np.mean([overlap(some[-back], some[-back - periods]) for back in range(1, 5)], axis=0)
    likely = np.union1d(np.argsort(-likeness, kind="stable")[:8], np.flatnonzero(likeness > _ALIKE)[:8])
    kept = min((_routing_loop(ids, period) for period in periods[likely[likeness[likely] > _UNLIKE]]), default=tokens)
    cyclic = ids[0].size < _REAL_WIDTH and kept < tokens and np.array_equal(ids[kept:], ids[:-kept])
    return tokens if cyclic else int(kept)


def without_loops(trace: Trace) -> tuple[Trace, str]:
    """A trace that has no signals, with each request cut where it starts to repeat; and what to tell the user."""
    lengths, firsts = np.diff(trace.bounds), trace.bounds[:-1] + trace.prompt_tokens
    kept = trace.prompt_tokens + [
        before_loop(trace.ids[first:end], None if trace.token_ids is None else trace.token_ids[first:end])
        for first, end in zip(firsts, trace.bounds[1:], strict=True)
    ]
    if (kept == lengths).all():
        return trace, ""
    keep = np.arange(trace.tokens) < np.repeat(trace.bounds[:-1] + kept, lengths)
    token_ids, weights = (None if array is None else array[keep] for array in (trace.token_ids, trace.weights))
    bounds = np.append(0, kept.cumsum())
    cut = replace(trace, ids=trace.ids[keep], bounds=bounds, token_ids=token_ids, weights=weights)
    return cut, _note(lengths, kept)


def _note(lengths: np.ndarray, kept: np.ndarray) -> str:
    cut = np.flatnonzero(kept < lengths)
    places = ", ".join(f"request {each} at token {kept[each]:,} of {lengths[each]:,}" for each in cut[:5])
    return (
        f"Cut {(lengths - kept).sum():,} tokens from {len(cut):,} request{'s' * (len(cut) > 1)} that ended in a loop, "
        f"which flatters every cache: {places}{', …' * (len(cut) > 5)}. To keep loops, add --keep-loops."
    )


def _is_long(repeated: int, period: int) -> bool:
    return repeated >= max(_SHORTEST, 2 * period) or repeated >= max(1.5 * _SHORTEST, period)


def _text_loop(token_ids: np.ndarray, period: int) -> int:
    first = period + 1 + np.flatnonzero(token_ids[period:] != token_ids[:-period]).max(initial=-1)
    return first if _is_long(len(token_ids) - first, period) else len(token_ids)


def _routing_loop(ids: np.ndarray, period: int) -> int:
    """Rounds route alike but not the same, since each has more context than the last."""
    tokens, least = len(ids), max(_SHORTEST, period)
    if tokens < least + period or overlap(ids[-least:], ids[-least - period : -period]).mean() < _UNLIKE:
        return tokens
    likeness = overlap(ids[period:], ids[:-period])
    repeated = int(np.cumsum(likeness[::-1] - _UNLIKE).argmax()) + 1
    first, alike = tokens - repeated, likeness[-repeated:].mean()
    if not _is_long(repeated, period) or alike < _ALIKE:
        return tokens
    # Routing that changes slowly, or always favours a few experts, is no more like the last round than the last token.
    neighbours = overlap(ids[first:], ids[first - 1 : -1]).mean()
    stuck = alike > _STUCK and overlap(ids[first:], ids[-1]).mean() > _ALIKE
    return first if stuck or alike > neighbours + 0.1 else tokens
