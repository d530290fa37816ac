"""Continuous batching: who is admitted, and whose tokens make up the next step. It knows nothing of time."""

from collections.abc import Callable

import numpy as np

from moesim.compiled import Bytes, Hook, Ints, Struct, compiled
from moesim.engine.metrics.progress import Progress
from moesim.engine.server.kv_cache import KvCache
from moesim.policies.step import Step
from moesim.system.deployment import Workload
from moesim.system.servers import Site

_GOLDEN = 0.6180339887498949  # its multiples spread evenly, so that no two requests accept their drafts in step


class Scheduler(Struct):
    """A request joins the attention group that runs the fewest, once its KV cache fits there."""

    kv: KvCache
    in_flight: int  # the most that may run
    closed: bool  # every request is its own, and each that finishes is replaced at once
    hands_over: bool  # a request leaves at the end of its prompt, and its KV cache stays until it is released
    max_batch_tokens: int
    arrived: int
    finished: int
    most_running: int
    preempted: int
    fetch: Hook  # asked as `request` is admitted. If it answers 1, some KV cache is on its way, and it calls `start`
    request: int
    forget: Callable[[int], None] | None = None  # told of a request that has lost its KV cache, before it is put back
    _preempt: Hook
    _stages: int
    _drafts: int
    _accepted: float
    _mixes: bool
    _poll: int
    _balance: int
    _batches: int  # so far
    _takes_prompts: bool
    _prompting: Ints  # [groups] requests whose prompts are ready

    # Each of these is [requests]. The first four are those of the fleet's Progress.
    group: Ints
    position: Ints
    decodes_from: Ints
    length: Ints
    waits: Bytes  # the batching policy has it sit the next step out
    _sent: Ints  # tokens in steps that are under way
    _verified: Ints  # steps of speculation
    _prompt: Ints
    _prompt_first: Ints  # where its rows start in `_prompt_rows`
    _decode_first: Ints
    _prompt_rows: Ints
    _decode_rows: Ints

    running: Ints  # [groups]
    places: Ints  # [groups]
    _all_running: int
    _tokens_left: Ints  # [groups]

    # Each list of requests is an array and its length.
    waiting: int
    _first_waiting: int
    _waiting: Ints  # a ring
    prefilling: int
    _prefilling: Ints
    decoding: int
    _decoding: Ints
    left: int  # with the last step
    leavers: Ints

    def __init__(self, site: Site, workload: Workload, progress: Progress, kv: KvCache, alone: bool) -> None:
        """If its server is `alone`, it keeps to the workload's concurrency. Else the front end does."""
        requests, system, count = progress.requests, site.stages[-1].system, len(progress.length)
        self.requests, self.workload, self.kv, self._stages = requests, workload, kv, len(site.stages)
        self.closed, self.max_batch_tokens = alone and requests.arrival is None, workload.max_batch_tokens
        self.in_flight = (alone and workload.concurrency) or (1 if self.closed else count)
        self.hands_over, self.fetch = site.pool.role == "prefill", Hook()
        self._preempt = Hook(self._make_room if kv.growth.any() else None)
        self._drafts, self._accepted = system.drafts, system.accepted
        self.assign(**{name: getattr(progress, name) for name in ("group", "position", "decodes_from", "length")})
        self._prompt_rows, self._prompt_first = requests.prompts.rows, requests.prompts.first
        self._decode_rows, self._decode_first = requests.decodes.rows, requests.decodes.first
        self._prompt = requests.prompt
        self._waiting, self._prefilling, self._decoding, self.leavers = np.zeros((4, count), np.int64)
        (self._sent, self._verified), self.waits = np.zeros((2, count), np.int64), np.zeros(count, np.uint8)
        self.running, self._tokens_left, self._prompting = np.zeros((3, system.groups), np.int64)
        engine = system.serving
        self._mixes, self._poll, self._balance = engine.mixes, engine.poll, engine.balance if system.groups > 1 else 1
        self.places = np.full(system.groups, workload.max_batch)

    @property
    def most_tokens(self) -> int:
        """In any step. After a failure, a request's whole length may be a prompt."""
        running, width = min(self.in_flight, int(self.places.sum()), len(self.length)), 1 + self._drafts
        by_groups = len(self.places) * max(self.max_batch_tokens, self.workload.max_batch * width)
        return min(by_groups, int(np.partition(self.length, -running)[-running:].sum()) + running * self._drafts)

    @property
    def tokens_to_come(self) -> int:
        """At most, in the steps of the requests that it knows of, if none is preempted."""
        known = slice(None) if self.closed else np.concatenate([self._queued(), *self.admitted()])
        return int((self.length[known] - self.position[known]).sum()) * (1 + self._drafts)

    @compiled
    def queue(self, request: int) -> None:
        self._waiting[(self._first_waiting + self.waiting) % len(self._waiting)] = request
        self.waiting, self.arrived = self.waiting + 1, self.arrived + 1

    @compiled
    def arrive(self, count: int) -> None:
        """Queue the requests up to number `count`, if all are its own."""
        while self.arrived < min(count, len(self.length)):
            self.queue(self.arrived)

    @compiled
    def admit(self) -> None:
        """Start waiting requests, in order."""
        if self.closed:
            self.arrive(self.finished + self.in_flight)
        for group in range(len(self.running) if self._preempt.given else 0):
            if self.kv.is_full(group):
                self._preempt.run()
        while self.waiting and self._all_running < self.in_flight:
            request, best = self._waiting[self._first_waiting], -1
            tokens_left = self.length[request] - self.decodes_from[request]
            for group, running in enumerate(self.running):
                if running < self.places[group] and self.kv.fits(request, group, tokens_left):
                    best = group if best < 0 or running < self.running[best] else best
            if best < 0:
                break
            self._first_waiting, self.waiting = (self._first_waiting + 1) % len(self._waiting), self.waiting - 1
            self.request, self.group[request], self._all_running = request, best, self._all_running + 1
            self.running[best] += 1
            self.kv.reserve(request, best, tokens_left)
            if not (self.fetch.given and self.fetch.run()):
                self.start(request)
        self.most_running = max(self.most_running, self._all_running)

    @compiled
    def start(self, request: int) -> None:
        """Let an admitted request into steps, unless it has no more to do here."""
        if self.position[request] < self.decodes_from[request]:
            self._prefilling[self.prefilling], self.prefilling = request, self.prefilling + 1
        elif self.position[request] < self.length[request] and not self.hands_over:
            self._decoding[self.decoding], self.decoding = request, self.decoding + 1
        else:
            self.leavers[self.left], self.left, self.finished = request, self.left + 1, self.finished + 1
            self.running[self.group[request]] -= 1
            self._all_running -= 1
            if not self.hands_over:
                self.kv.release(request, self.group[request])

    @compiled
    def batch(self, step: Step) -> None:
        """Fill a step: tokens for decoding requests, then chunks of prompts. A pipeline's steps share the decoding."""
        step.clear()
        left = self._tokens_left
        left[:] = self.max_batch_tokens
        self._time_prompts()
        apart = self._takes_prompts and not self._mixes
        for request in self._decoding[: self.decoding]:
            if apart and self._prompting[self.group[request]]:
                continue
            if not (self.waits[request] or self._sent[request]) and step.members * self._stages < self.decoding:
                left[self.group[request]] -= 1 + self._drafts
                self._add(step, request, 1 + self._drafts, self._yields(request) if self._drafts else 1)
        step.decoding, step.decoders = step.tokens, step.members
        for request in self._prefilling[: self.prefilling * self._takes_prompts]:
            rest = self.decodes_from[request] - self.position[request] - self._sent[request]
            size = min(left[self.group[request]], rest)
            if size > 0 and not self.waits[request]:
                left[self.group[request]] -= size
                self._add(step, request, size, size)

    @compiled
    def _time_prompts(self) -> None:
        """Decide whether this step takes prompts. Once some have waited for their turn, all that are ready run."""
        self._prompting[:], groups, self._batches = 0, 0, self._batches + 1
        for request in self._prefilling[: self.prefilling]:
            if not self.waits[request] and self.position[request] + self._sent[request] < self.decodes_from[request]:
                groups += self._prompting[self.group[request]] == 0
                self._prompting[self.group[request]] += 1
        every = self._poll if groups == len(self._prompting) else max(self._poll, self._balance)
        self._takes_prompts = groups > 0 and (self._takes_prompts or not self.decoding or self._batches % every == 0)

    @compiled
    def _yields(self, request: int) -> int:
        """The whole number on either side of the accepted mean that keeps the request's total closest to it."""
        before = self._verified[request] * self._accepted + request * _GOLDEN % 1
        self._verified[request] += 1
        tokens = int(before + self._accepted) - int(before)
        return max(min(tokens, 1 + self._drafts, self.length[request] - self.position[request]), 1)

    @compiled
    def _add(self, step: Step, request: int, size: int, yields: int) -> None:
        """Its next tokens' rows. A rejected draft is another token of the same output, from half of it away."""
        position, prompt = self.position[request] + self._sent[request], self._prompt[request]
        step.done[step.members], step.yields[step.members] = position, yields
        self._sent[request] += yields
        rows, first = step.add(request, size), self._decode_first[request]
        in_prompt, output = min(max(prompt - position, 0), yields), max(self.length[request] - prompt, 2 * size)
        _wrap_copy(self._prompt_rows, self._prompt_first[request] + position, rows[:in_prompt])
        _wrap_copy(self._decode_rows, first + position + in_prompt - prompt, rows[in_prompt:yields])
        if yields < size:
            _wrap_copy(self._decode_rows, first + (position + yields - prompt + output // 2) % output, rows[yields:])

    @compiled
    def advance(self, step: Step) -> None:
        """Count a step as done."""
        for member in range(step.members):
            request, tokens = step.requests[step.firsts[member]], step.yields[member]
            self.position[request] += tokens
            self._sent[request] -= tokens
            if member < step.decoders and self._preempt.given:
                self.kv.take(request, self.group[request], self.kv.growth[request] * tokens)
        decoding, prefilling = self._decoding[: self.decoding], self._prefilling[: self.prefilling]
        self.decoding = self.prefilling = self.left = 0
        for request in decoding:
            self.start(request)
        for request in prefilling:
            self.start(request)

    def admitted(self) -> tuple[np.ndarray, np.ndarray]:
        """The requests that decode, and those in their prompts."""
        return self._decoding[: self.decoding], self._prefilling[: self.prefilling]

    def _queued(self) -> np.ndarray:
        return self._waiting.take(self._first_waiting + np.arange(self.waiting), mode="wrap")

    def empty_queue(self) -> list[int]:
        """Empty the queue."""
        requests, self.waiting = self._queued().tolist(), 0
        return requests

    @property
    def next_waiting(self) -> int:
        return int(self._waiting[self._first_waiting])

    def running_in(self, group: int) -> np.ndarray:
        """A group's requests, the furthest on first."""
        running = np.append(*self.admitted())
        return running[self.group[running] == group]

    def restart(self, requests: np.ndarray) -> None:
        """Take away running requests' KV cache. They go to the head of the queue, to build it again."""
        for request in requests.tolist():
            self.running[self.group[request]] -= 1
            self.kv.release(request, self.group[request])
            if self.forget:
                self.forget(request)
        decoding, prefilling = self.admitted()
        lost = decoding[np.isin(decoding, requests)]
        self.decodes_from[lost] = self.position[lost]
        self.position[requests] = self.decodes_from[requests] * self.workload.prefilled
        self.decoding, self.prefilling = _without(decoding, requests), _without(prefilling, requests)
        self._first_waiting = (self._first_waiting - len(requests)) % len(self._waiting)
        self._waiting.put(self._first_waiting + np.arange(len(requests)), requests, mode="wrap")
        self.waiting, self._all_running = self.waiting + len(requests), self._all_running - len(requests)

    def _make_room(self) -> None:
        """Preempt the newest requests of each group whose pages have run out."""
        for group in range(len(self.running)):
            for request in self.running_in(group)[::-1] if self.kv.is_full(group) else ():
                if self.kv.is_full(group) and not self._sent[request]:
                    self.restart(np.array([request]))
                    self.preempted += 1

    def lose(self, group: int) -> None:
        """Close a failed group."""
        self.places[group] = 0
        self.restart(self.running_in(group))

    def rehearsal(self) -> "Scheduler":
        """A copy that can run ahead without changing this one."""
        lists = ("_waiting", "_prefilling", "_decoding", "leavers")
        twin = self.copy("group", "position", "running", "_sent", "_verified", *lists)
        twin.kv, twin.fetch = self.kv.twin(), Hook()
        return twin


@compiled
def _wrap_copy(source: np.ndarray, first: int, rows: np.ndarray) -> None:
    at = first % len(source) if len(rows) else 0
    for index in range(len(rows)):
        rows[index], at = source[at], at + 1 if at + 1 < len(source) else 0


def _without(requests: np.ndarray, lost: np.ndarray) -> int:
    """Close up a list, and return its new length."""
    kept = requests[~np.isin(requests, lost)]
    requests[: len(kept)] = kept
    return len(kept)
