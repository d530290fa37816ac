"""A run's timeline in the Trace Event format, which ui.perfetto.dev opens."""

from collections.abc import Mapping, Sequence
from typing import Any

from moesim.engine.metrics.timeline import Span

LANES = ("compute", "copies", "cpu", "links")


def trace_events(spans: Sequence[Span], name: str, gpus: Mapping[int, str]) -> dict[str, Any]:
    """Each GPU is a process and each of its lanes a thread. `gpus` names them.

    Perfetto drops a slice that overlaps another on its thread without nesting in it, so spans that overlap get further
    threads. Times are rounded to its nanoseconds first, or neighbours would overlap by a rounding error.
    """
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], list[int]] = {}  # of each lane
    free_at: dict[int, int] = {}  # of each thread
    first_thread = 2 + max((span.gpu for span in spans), default=0)  # ids that no process has
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        lane = threads.setdefault((span.gpu, span.lane), [])
        thread = next((each for each in lane if free_at[each] <= start), None)
        if thread is None:
            lane.append(thread := first_thread + len(free_at))
        free_at[thread] = end
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        events.append({"ph": "X", "name": span.name, "cat": span.lane, "pid": span.gpu + 1, "tid": thread, **times})
    titles = {gpu: f"{gpus[gpu]}: {name}" for gpu, _ in sorted(threads)}
    about = [_about("process_name", gpu, 0, name=title) for gpu, title in titles.items()]
    for (gpu, lane_name), lane in threads.items():
        order = LANES.index(lane_name) if lane_name in LANES else len(LANES)
        for thread in lane:
            about.append(_about("thread_name", gpu, thread, name=lane_name))
            about.append(_about("thread_sort_index", gpu, thread, sort_index=order))
    return {"traceEvents": about + events, "displayTimeUnit": "ns"}


def _about(what: str, gpu: int, thread: int, **args: Any) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": gpu + 1, "tid": thread, "args": args}
