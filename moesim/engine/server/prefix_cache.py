"""The prefix cache: the KV of earlier prompts, kept in the memory that running requests leave free, then in RAM."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Generator
from functools import lru_cache, partial
from itertools import accumulate, pairwise, takewhile
from math import inf
from typing import Any

import numpy as np
import simpy

from moesim.engine.job import Job
from moesim.engine.requests import Requests
from moesim.engine.server.scheduler import Scheduler
from moesim.engine.stage import Stage
from moesim.errors import Infeasible

Block = tuple[int, int]  # a hash of the prompt up to the block's end, and the block's tokens
Blocks = Callable[[int], list[Block]]  # those of a request's prompt that another may share
_TOKENS = 16  # in a block of a trace's own tokens, as in vLLM
_MOST_PARTS = 64


def blocks_of(job: Job, requests: Requests) -> Blocks | None:
    """None if there is no prefix cache."""
    wanted, shared, schedule = job.system.kv.prefix_cache, job.workload.shared_tokens, job.schedule
    hashes, tokens = schedule.hashes if schedule else None, job.trace.token_ids
    if wanted is False or job.workload.prefilled or not (wanted or shared or hashes):
        return None
    if not (shared or hashes or tokens is not None):
        raise Infeasible(
            "kv.prefix_cache: Nothing says what prompts share. Give `workload.shared_tokens`, arrivals with "
            "`hash_ids`, or a trace with token ids."
        )

    short = requests.prompt[requests.prompt < shared]  # each of these has a part of what the others share
    edges = np.unique([0, shared, *(short - short % max(_TOKENS, shared // _MOST_PARTS))]).tolist()

    @lru_cache(maxsize=1024)
    def blocks(request: int) -> list[Block]:
        prompt, stream = int(requests.prompt[request]), requests.prompts
        if schedule and hashes:
            return _chained(hashes[requests.number[request]], schedule.block_tokens, prompt)
        if shared or tokens is None:
            return [(first, end - first) for first, end in pairwise(edges) if end <= prompt]
        ids = tokens[stream.at(request, np.arange(prompt - prompt % _TOKENS))]
        return _chained([each.tobytes() for each in ids.reshape(-1, _TOKENS)], _TOKENS, prompt)

    return blocks


def _chained(names: list[Any], size: int, prompt: int) -> list[Block]:
    chain = accumulate(names, lambda before, name: hash((before, name)))
    return [(name, min(size, prompt - first)) for name, first in zip(chain, range(0, prompt, size), strict=False)]


class _Tier(OrderedDict[Block, None]):
    """Blocks, from the least recently used."""

    tokens = 0

    def add(self, block: Block) -> None:
        self.discard(block)
        self[block], self.tokens = None, self.tokens + block[1]

    def discard(self, block: Block) -> None:
        if block in self:
            del self[block]
            self.tokens -= block[1]

    def trim(self, room: float) -> Generator[Block]:
        while self and self.tokens > room:
            self.discard(block := next(iter(self)))
            yield block


class PrefixCache:
    """Each attention group has its own, and they share the server's RAM. Running requests' blocks are found too."""

    def __init__(self, blocks: Blocks, scheduler: Scheduler, stages: list[Stage], ram: int) -> None:
        self.blocks, self.scheduler, self.stages, self.counters = blocks, scheduler, stages, stages[0].counters
        groups, mean = range(len(scheduler.places)), max(float(scheduler.requests.prompt.mean()), 1.0)
        self._live, self._idle, self._ram = [Counter[Block]() for _ in groups], [_Tier() for _ in groups], _Tier()
        self._token_bytes = [float(stage.system.kv_bytes(mean)) / mean for stage in stages]  # on each GPU
        whole = sum(float(stage.system.model.held_bytes(mean)) for stage in stages) / mean
        self._ram_tokens = ram / whole if whole else inf
        self._using: dict[int, tuple[int, list[Block]]] = {}
        self._admitted = np.zeros(len(scheduler.length), bool)
        if ram and not stages[0].system.topology.load_route(0):
            raise Infeasible("kv.host: There is no link to load the KV cache over. Add `hardware.pcie`.")

    def match(self, request: int) -> int:
        """The tokens of a prompt that the best of its groups has."""
        working = np.flatnonzero(self.scheduler.places).tolist()
        return max(_tokens(self._found(request, group)) for group in working)

    def admit(self, request: int) -> Callable[[], Generator[simpy.Event]] | None:
        """Skip what is cached, but for one token, which gives the first logits. Return what loads any from RAM."""
        scheduler, blocks = self.scheduler, self.blocks(request)
        group, position = int(scheduler.group[request]), int(scheduler.position[request])
        found, live, idle = self._found(request, group), self._live[group], self._idle[group]
        loaded = _tokens([block for block in found if block not in live and block not in idle])
        for block in blocks:
            idle.discard(block)
            self._ram.discard(block)
        live.update(blocks)
        self._using[request], again, self._admitted[request] = (group, blocks), self._admitted[request], True
        self._trim(group)
        if (skipped := min(_tokens(found), int(scheduler.decodes_from[request]) - 1) - position) <= 0:
            return None
        scheduler.position[request] += skipped
        if not again and scheduler.decodes_from[request] == scheduler.requests.prompt[request]:
            self.counters.cached_tokens += skipped
        return partial(self._load, group, loaded) if loaded else None

    def leave(self, request: int) -> None:
        """The blocks that it has computed stay for as long as there is room. The last of them goes first."""
        if request not in self._using:
            return
        group, blocks = self._using.pop(request)
        live, works = self._live[group], self.scheduler.places[group] > 0
        lacking = _tokens(blocks) - int(self.scheduler.position[request]) * works
        for block in reversed(blocks):
            live[block] -= 1
            if not live[block]:
                del live[block]
                if lacking <= 0:
                    self._idle[group].add(block)
            lacking -= block[1]
        if works:
            self._trim(group)

    def _found(self, request: int, group: int) -> list[Block]:
        live, idle, ram = self._live[group], self._idle[group], self._ram
        return list(takewhile(lambda block: block in live or block in idle or block in ram, self.blocks(request)))

    def _trim(self, group: int) -> None:
        kv, size = self.scheduler.kv, max(self._token_bytes)
        for block in self._idle[group].trim((kv.room[group] - kv.used[group]) / size if size else inf):
            self._ram.add(block)
        list(self._ram.trim(self._ram_tokens))

    def _load(self, group: int, tokens: int) -> Generator[simpy.Event]:
        landings = []
        for stage, size in zip(self.stages, self._token_bytes, strict=True):
            width = stage.system.parallel.attention
            for gpu in range(group * width, (group + 1) * width):
                landings.append(stage.fabric.send(route := stage.system.topology.load_route(gpu), size * tokens))
                self.counters.moved[route] += size * tokens
                self.counters.kv_moved_bytes += size * tokens
        yield self.stages[0].fabric.env.all_of(landings)


def _tokens(blocks: list[Block]) -> int:
    return sum(tokens for _, tokens in blocks)
