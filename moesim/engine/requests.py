"""The requests of a run: when each arrives, how long it is, and which of the trace's tokens stand for its own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moesim.errors import InputError
from moesim.system.deployment import Range, Workload, ends
from moesim.trace import Trace

MAX_TOKENS = 200_000_000
DEFAULT_ARRIVALS = 200
_DRIFTING = 0.15  # outputs whose deviation is this share of their mean are out of step after a round or two
_LAP_SHIFT = 7919  # each lap of a reused trace starts elsewhere, so that no two requests in a batch are twins


@dataclass(frozen=True)
class Schedule:
    """Real arrivals. Every array is `[requests]`."""

    seconds: np.ndarray
    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    hashes: list[list[Any]] | None = None  # of each block of its prompt
    block_tokens: int = 0


@dataclass(frozen=True)
class Stream:
    """Rows of the trace that requests draw on, one after another, going round again if they run out."""

    rows: np.ndarray
    first: np.ndarray  # [requests] where each request starts in `rows`
    reused: bool

    @classmethod
    def dealt(cls, rows: np.ndarray, lengths: np.ndarray, own_lengths: np.ndarray) -> "Stream":
        """A request that is cut short skips the rest of its own rows, or a batch would be slices of one text."""
        spans = np.maximum(lengths, np.resize(own_lengths, len(lengths)))
        first = spans.cumsum() - spans
        reused = (first + lengths)[lengths > 0].max(initial=0) > len(rows)
        return cls(rows, first + first // len(rows) * _LAP_SHIFT, bool(reused))

    def at(self, request: int, positions: np.ndarray) -> np.ndarray:
        return self.rows[(self.first[request] + positions) % len(self.rows)]  # take's mode="wrap" loops once a lap


@dataclass(frozen=True)
class Requests:
    """In the order that they start. Every array is `[requests]`, where one that is cut in two counts twice."""

    prompt: np.ndarray  # tokens
    decode: np.ndarray  # tokens
    arrival: np.ndarray | None  # seconds; None is a closed loop
    prompts: Stream
    decodes: Stream
    borrowed: bool  # the trace lacks a phase that the workload has
    number: np.ndarray  # which of the workload's requests each is, or is a part of
    under_way: int = 0  # this many of the first are decoding as the run begins, with their "prompt" in the KV cache

    def __len__(self) -> int:
        return len(self.prompt)


def make_requests(
    trace: Trace, workload: Workload, schedule: Schedule | None, rng: np.random.Generator, places: int = 0
) -> Requests:
    """The servers have `places` for requests that decode together; by default, those of one attention group."""
    prompt_rng, output_rng, phase_rng = rng.spawn(3)
    replayed = ~trace.profile
    if not replayed.any():
        raise InputError("Every request of the trace is a profile request, so none is left to replay. Lower `profile`.")
    own_prompt = trace.prompt_tokens[replayed]
    own_decode = np.diff(trace.bounds)[replayed] - own_prompt
    arrival = None
    if schedule and workload.arrivals:
        count = min(workload.requests or len(schedule.seconds), len(schedule.seconds))
        arrival = schedule.seconds[:count] / workload.arrivals.speedup
        prompt, output = schedule.prompt_tokens[:count], schedule.output_tokens[:count]
    else:
        count = workload.requests or max(len(own_prompt), workload.concurrency or 1)
        if workload.arrivals and workload.arrivals.rate:
            count = workload.requests or max(count, DEFAULT_ARRIVALS)
            arrival = rng.exponential(1 / workload.arrivals.rate, count).cumsum()
        prompt, output = np.resize(own_prompt, count), np.resize(own_decode + (own_prompt > 0), count)
    if workload.prompt_tokens is not None:
        prompt = _drawn(workload.prompt_tokens, count, prompt_rng)
    if workload.output_tokens is not None:
        output = _drawn(workload.output_tokens, count, output_rng)
    decode = np.maximum(output - (prompt > 0), workload.prefilled | (prompt == 0))
    routed_prompt = prompt * (not workload.prefilled)
    if (tokens := int(routed_prompt.sum() + decode.sum())) > MAX_TOKENS:
        raise InputError(f"The workload has {tokens:,} tokens; the limit is {MAX_TOKENS:,}. Lower `workload.requests`.")
    prompts, decodes, borrowed = _streams(trace, (routed_prompt, own_prompt), (decode, own_decode))
    requests = Requests(prompt, decode, arrival, prompts, decodes, borrowed, np.arange(count))
    running = min(workload.concurrency or 1, places or workload.max_batch)
    return _settled(requests, running, phase_rng) if _settles(trace, workload, decode) else requests


def _streams(trace: Trace, *phases: tuple[np.ndarray, np.ndarray]) -> tuple[Stream, Stream, bool]:
    """From the workload's lengths and the trace's own, of prompts and then of output. Also whether one is borrowed.

    A trace with one phase lends it to the other, backwards, so that a prompt does not foretell its own output.
    """
    replayed, streams, borrowed = trace.tokens_of(~trace.profile), [], False
    rows = np.flatnonzero(replayed & ~trace.decode), np.flatnonzero(replayed & trace.decode)
    for phase, (lengths, own) in enumerate(phases):
        if len(rows[phase]):
            streams.append(Stream.dealt(rows[phase], lengths, own))
        else:
            streams.append(Stream.dealt(rows[1 - phase][::-1], lengths, phases[1 - phase][1]))
            borrowed |= bool(lengths.any())
    return streams[0], streams[1], borrowed


def _drawn(length: int | Range, count: int, rng: np.random.Generator) -> np.ndarray:
    """The same seed ranks the requests alike in any range, so that a sweep over lengths is smooth."""
    shortest, longest = ends(length)
    return shortest + (rng.random(count) * (longest - shortest + 1)).astype(np.int64)


def _settles(trace: Trace, workload: Workload, decode: np.ndarray) -> bool:
    """Whether the run is a closed loop in which it matters when the prompts come."""
    concurrency = workload.concurrency or 1
    if workload.arrivals or workload.prefilled or concurrency == 1:
        return False
    if workload.start:
        return workload.start == "settled"
    is_loop = len(decode) > concurrency or (trace.provenance.synthetic and not workload.requests)
    is_recording = not trace.provenance.synthetic and workload.prompt_tokens is workload.output_tokens is None
    # Policies learn from a recorded request's own prompt, so it stays whole if its lengths drift apart by themselves.
    return is_loop and not (is_recording and decode.std() > _DRIFTING * decode.mean())


def _settled(requests: Requests, running: int, rng: np.random.Generator) -> Requests:
    """The same work, in a loop that has been running for a long time.

    Requests that start together and have one length would share their prefill steps for ever. In a real loop they
    drift apart, until each is at a random point of its output. So the last round is cut at such points, and what
    follows each cut moves to the start of the run. No token is added or lost, and the loop is full to its end.
    """
    cut = requests.number[-running:]
    cut = cut[(requests.prompt[cut] > 0) & (requests.decode[cut] > 0)]
    # Gaps between random points are exponential. Taking their quantiles makes a few points typical of many.
    gaps = -np.log((rng.permutation(len(cut)) + 0.5) / len(cut))
    share_left = (gaps.cumsum() - gaps / 2) / gaps.sum()  # rising: the first place to come free has the most to do
    left = np.ceil(share_left * requests.decode[cut]).astype(np.int64)
    done, decode = requests.decode[cut] - left, requests.decode.copy()
    decode[cut] = done
    number = np.append(cut, requests.number)
    skipped = np.append(done, np.zeros(len(requests), np.int64))
    return replace(
        requests,
        prompt=requests.prompt[number] + skipped,
        decode=np.append(left, decode),
        prompts=replace(requests.prompts, first=requests.prompts.first[number]),
        decodes=replace(requests.decodes, first=requests.decodes.first[number] + skipped),
        number=number,
        under_way=len(cut),
    )


def routing_reuse(trace: Trace, requests: Requests, prefilled: bool) -> np.ndarray:
    """`[2, 3]`, for prompts and then output: the mean uses of a token, the mean uses of a request, and those requests.

    Intervals need them, since a repeat is no new evidence. All three count only the trace's tokens and requests that
    were used. A phase with no tokens has the other's figures.
    """
    begun = np.arange(len(requests)) >= requests.under_way
    phases = [(requests.prompts, requests.prompt * begun * (not prefilled)), (requests.decodes, requests.decode)]
    figures = [_reuse(trace, stream, lengths, begun.sum()) for stream, lengths in phases if lengths.any()]
    return np.array([figures[0], figures[-1]], float)


def _reuse(trace: Trace, stream: Stream, lengths: np.ndarray, requests: int) -> tuple[float, float, int]:
    size = len(stream.rows)
    starts = stream.first % size
    edges = np.bincount(starts, minlength=2 * size) - np.bincount(starts + lengths.clip(max=size), minlength=2 * size)
    used = stream.rows[edges.cumsum().reshape(2, size).any(axis=0)]  # the second half is what went round again
    texts = len(np.unique(trace.bounds.searchsorted(used, side="right")))
    return lengths.sum() / len(used), requests / texts, texts
