"""The responses in a file, with the chunks of each streamed one joined into what the server would have sent whole."""

from collections.abc import Iterable, Iterator
from typing import Any

FIELD = "routed_experts"
_KEPT = (FIELD, f"prompt_{FIELD}", "prompt_token_ids", "finish_reason", "usage", "model", "object")


def unwrapped(document: Any) -> Iterator[Any]:
    """A batch is a list, a batch file wraps each response, and a list may hold a list for each stream."""
    for each in document if isinstance(document, list) else [document]:
        for response in each if isinstance(each, list) and each and isinstance(each[0], dict) else [each]:
            yield inside(inside(response, "response"), "body") or response


def whole_responses(documents: Iterable[Any]) -> Iterator[Any]:
    """The chunks of several streams may be mixed. A stream that was cut short comes last, with what it had."""
    streams: dict[str, dict] = {}  # those under way, by id
    for response in (response for document in documents for response in unwrapped(document)):
        if meta := inside(response, "meta_info"):  # SGLang's own endpoint: the last event says everything
            name = str(meta.get("id"))
            if meta.get("finish_reason", "") is None and not has(meta):
                streams[name] = response
            else:
                streams.pop(name, None)
                yield response
            continue
        name = str(response.get("id") or response.get("request_id") or "") if isinstance(response, dict) else ""
        if name in streams and _repeats(streams[name], response):
            yield streams.pop(name)
        if not _is_chunk(response, name, streams):
            yield response
            continue
        _add(streams.setdefault(name, {"choices": [], "sglext": {}, "streamed": True}), response)
        if has(response, "usage") and not response["choices"]:  # the counts close a stream
            stream = streams.pop(name)
            if has(stream["sglext"]):
                _gather_choices(stream, streams)
            if stream["choices"] or stream["sglext"]:
                yield stream
    while streams:
        routed = (name for name, stream in streams.items() if has(stream.get("sglext")))
        yield streams.pop(next(routed, next(iter(streams))))  # its other choices would be refused for a wrong reason


def has(holder: Any, name: str = FIELD) -> bool:
    return isinstance(holder, dict) and holder.get(name) is not None


def inside(holder: Any, name: str, kind: type = dict) -> Any:
    """A field of the expected kind, or an empty one."""
    return holder[name] if has(holder, name) and isinstance(holder[name], kind) else kind()


def _is_chunk(response: Any, name: str, streams: dict[str, dict]) -> bool:
    """Chunks from `/v1/completions` do not say that they are."""
    choices = response.get("choices") if isinstance(response, dict) else None
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        return False
    if name in streams or not choices:
        return True
    if has(response, f"prompt_{FIELD}") or (has(response, "usage") and has(response.get("sglext"))):
        return False
    if has(response, "usage") and all(map(has, choices)):
        return False
    unfinished = any("delta" in choice or choice.get("finish_reason", "") is None for choice in choices)
    return unfinished or (bool(name) and not has(response, "usage"))


def _repeats(stream: dict, chunk: Any) -> bool:
    """Routing comes once, so a second lot opens another stream with the same id."""
    routed = [choice["index"] for choice in stream.get("choices", ()) if has(choice)]
    again = any(has(choice) and choice.get("index", 0) in routed for choice in inside(chunk, "choices", list))
    return again or "meta_info" in stream or (has(stream["sglext"]) and has(inside(chunk, "sglext")))


def _add(stream: dict, chunk: dict) -> None:
    stream |= {name: chunk[name] for name in _KEPT if has(chunk, name)}
    stream["sglext"] |= {name: value for name, value in inside(chunk, "sglext").items() if value is not None}
    for choice in chunk["choices"]:
        index = choice.get("index", 0)
        if not (joined := next((each for each in stream["choices"] if each["index"] == index), None)):
            stream["choices"].append(joined := {"index": index})
        joined |= {name: choice[name] for name in _KEPT if has(choice, name)}


def _gather_choices(stream: dict, others: dict[str, dict]) -> None:
    """SGLang streams each choice under an id of its own, and the routing under that of the last to end."""
    for name, other in list(others.items()):
        taken, choices = [choice["index"] for choice in stream["choices"]], other.get("choices", ())
        ended = all("finish_reason" in choice and choice["index"] not in taken for choice in choices)
        if choices and ended and not other["sglext"]:
            stream["choices"] += others.pop(name)["choices"]
