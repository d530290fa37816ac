"""SGLang's expert distribution recorder in `per_token` mode.

It keeps a record for each forward pass, with physical ids `[all layers, tokens, 8]` padded with −1. Records name no
requests, so each is followed from pass to pass by its position.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from moesim.errors import InputError, located
from moesim.trace.arrays import Part
from moesim.trace.documents import numbers
from moesim.trace.importers.dump import Dump, logical

_EXTEND, _DECODE, _MIXED, _IDLE = 1, 2, 3, 4  # SGLang's ForwardMode
_IDS, _MAP = "topk_ids_of_layer", "last_physical_to_logical_map"


@dataclass(eq=False)
class _Request:
    parts: list[Part] = field(default_factory=list)
    position: int = 0  # of its next token


def is_recording(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("records"), list) and _MAP in document


def read_recording(document: dict[str, Any]) -> Dump:
    expert_map = numbers(document.get(_MAP), _MAP, (2,))
    requests: list[_Request] = []
    running: list[_Request] = []  # in the batch's order, then those prefilled since the last decode
    guesses = 0
    for number, record in enumerate(document["records"]):
        with located(f"record {number}"):
            runs = list(_runs(record))
        waiting = defaultdict[tuple[bool, int], deque[_Request]](deque)
        for request in running:
            waiting[True, request.position].append(request)
            if request.parts[-1].prompt_tokens:  # its prompt may go on
                waiting[False, request.position].append(request)
        advanced = []
        for position, part in runs:
            decodes = not part.prompt_tokens
            if record.get("forward_mode") == _MIXED and len(part.ids) == 1 and waiting[True, position]:
                decodes, part = True, replace(part, prompt_tokens=0)
            if not waiting[decodes, position]:
                requests.append(_Request())
                waiting[decodes, position].append(requests[-1])
            request = waiting[decodes, position].popleft()
            request.parts.append(replace(part, opens=not request.parts))
            request.position = position + len(part.ids)
            advanced.append(request)
        ended = bool(runs) and record.get("forward_mode") == _DECODE  # a request that sat out a decode is over
        guesses += ended and any(waiting[True, position] for position, _ in runs)
        running = advanced if ended else list(dict.fromkeys(running + advanced))

    def parts() -> Iterator[Part]:
        return (replace(part, ids=logical(part.ids, expert_map)) for request in requests for part in request.parts)

    notes = ["Physical ids were mapped with the recorder's last map, which is wrong for passes before a rebalance."]
    if guesses:
        notes.append(
            f"In {guesses:,} passes, one of several requests of one length ended. It was taken to be the last."
        )
    return Dump("SGLang's per_token recorder", parts, experts=int(expert_map.max()) + 1, notes=notes)


def _runs(record: Any) -> Iterator[tuple[int, Part]]:
    """Each request's tokens in one pass, with the position of the first."""
    if not isinstance(record, dict) or _IDS not in record:
        raise InputError(f"it has no '{_IDS}'. Record with --expert-distribution-recorder-mode per_token, or stat.")
    mode = record.get("forward_mode")
    if type(mode) is not int or mode not in (_EXTEND, _DECODE, _MIXED, _IDLE):
        raise InputError(f"its forward_mode is {mode}, not prefill or decode. Record without speculative decoding.")
    if mode == _IDLE:
        return
    ids = numbers(record[_IDS], _IDS, (3,)).transpose(1, 0, 2)
    positions, token_ids = (numbers(record.get(name), name, (1,)) for name in ("positions", "input_ids"))
    lengths = (
        np.ones(len(ids), int) if mode == _DECODE else numbers(record.get("extend_seq_lens"), "extend_seq_lens", (1,))
    )
    if not len(positions) == len(token_ids) == len(ids) >= lengths.sum() or lengths.min() < 1:
        raise InputError("its ids, positions and lengths count different tokens. Record again.")
    for end, length in zip(np.cumsum(lengths).tolist(), lengths.tolist(), strict=True):
        run = slice(end - length, end)
        yield int(positions[run.start]), Part(ids[run], True, 0 if mode == _DECODE else length, token_ids[run])
