"""The files that a scenario names, each read once."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from moesim.engine import Job
from moesim.engine.requests import DEFAULT_ARRIVALS
from moesim.errors import InputError, located
from moesim.policies.history import History
from moesim.policies.registry import Choice, find, is_object_name
from moesim.scenario.objects import Objects
from moesim.scenario.schema import Scenario
from moesim.system.deployment import ends
from moesim.system.model import Model
from moesim.trace import Trace, load_trace
from moesim.trace.file import trace_digest
from moesim.trace.statistics import loads
from moesim.trace.torch_files import is_torch_file

T = TypeVar("T")
_SYNTHETIC_IDS = 12_000_000  # by default a synthetic trace has no more than this, and is reused past it
# By a trace's digest and experts. A fit takes many seconds, and workers that are forked later inherit these.
_statistics: dict[tuple[str, int], Any] = {}


class Inputs:
    """`copy_of` finds a file by its path and digest, on a machine where the path itself does not exist."""

    def __init__(
        self, digests: dict[str, str] | None = None, copy_of: Callable[[str, str], Path] | None = None
    ) -> None:
        self._known: dict[Any, Any] = {}
        self.digests = digests or {}  # of every file read, by path
        self.objects = Objects()
        self._copy_of = copy_of

    @property
    def places(self) -> dict[str, Path]:
        """Where each file that was read lies on this machine."""
        return {path: self.objects.files.get(path, Path(path)) for path in self.digests}

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def read(self, reader: Callable[..., T], path: str, *options: Hashable) -> T:
        here = self.objects.files.get(path, Path(path))
        if path not in self.digests:
            if is_object_name(path) and path not in self.objects.files:
                raise InputError(
                    f"{path} was an object in a Python program. Write it with `save_trace`, and name that."
                )
            if not here.is_file():
                raise InputError(f"There is no file {path}. Paths are relative to the scenario's own folder.")
            self.digests[path] = trace_digest(here)
        here = self._copy_of(path, self.digests[path]) if self._copy_of else here
        return self._once((reader, path, *options), lambda: reader(here, *options))

    def job(self, scenario: Scenario, label: str, seed: int, timeline: bool = False) -> Job:
        """Everything that one run needs, in memory."""
        system = scenario.system
        trace = self._trace(scenario, seed)
        trace, profile = self._once((trace, scenario.profile, scenario.tuning), lambda: self._split(trace, scenario))
        choices = self._with_files(scenario.policies[label].choices)
        own = tuple(self._with_files(pool.choices) for pool in scenario.servers)
        schedule = None
        if (arrivals := scenario.workload.arrivals) and arrivals.file:
            from moesim.scenario.arrivals import read_arrivals  # pandas is slow to load

            schedule = self.read(read_arrivals, arrivals.file, arrivals.unit)
        return Job(system, scenario.workload, trace, profile, choices, seed, schedule, timeline, own)

    def _with_files(self, choices: dict[str, Choice]) -> dict[str, Choice]:
        if (placement := choices.get("placement")) and find("placement", placement.name).reads_file:
            options = placement.options | self.read(_read_placement, placement.options["path"])
            return choices | {"placement": replace(placement, options=options)}
        return choices

    def _fitted(self, path: str, model: Model) -> Trace:
        shape = (model.layers, model.experts, model.top_k)
        trace = self.read(load_trace, path)
        with located(f"{path} does not fit the model"):
            return self._once((path, shape), lambda: _fit(trace, model))

    def _trace(self, scenario: Scenario, seed: int) -> Trace:
        if scenario.trace.file:
            return self._fitted(scenario.trace.file, scenario.model)
        from moesim.trace.fit import MIN_TOKENS, fit  # these are slow to load
        from moesim.trace.synth import synthesise

        model, source = scenario.model, scenario.trace.synthetic.like
        like: Any
        if not source and isinstance(scenario.profile, str):  # or policies would learn from routing that never runs
            source = scenario.profile
            like = self._profile_file(source, scenario)
            if isinstance(like, Trace) and like.decode.sum() < MIN_TOKENS:
                like = loads(like.ids, like.experts)
        else:
            like = self.read(_read_routing, source) if source else None
        if source and isinstance(like, Trace):
            if (key := (self.digests[source], like.experts)) not in _statistics:
                _statistics[key] = fit(like)
            like = _statistics[key]
        shape = (model.layers, model.experts, model.top_k, *_synthetic_size(scenario), seed)
        router: dict[str, Any] = model.router | {"locality": scenario.trace.synthetic.locality}
        return self._once((*shape, *router.values(), source), lambda: synthesise(*shape, like=like, **router))

    def _split(self, trace: Trace, scenario: Scenario) -> tuple[Trace, History]:
        """The trace to replay, and what policies may learn from."""
        trace, profiled, table = self._profile(trace, scenario)
        if not scenario.tuning:
            return trace, History.profile(profiled, table)
        if not profiled.profile.any():
            raise InputError("Tuning needs profile requests, and there are none. Add `profile: 50%`.")
        tuning = _tuning_requests(profiled)
        return replace(profiled, profile=~tuning), History.profile(
            replace(profiled, profile=profiled.profile & ~tuning)
        )

    def _profile(self, trace: Trace, scenario: Scenario) -> tuple[Trace, Trace, np.ndarray | None]:
        """The trace to replay, the one whose marked requests are the profile, and a load table if that was given."""
        source = scenario.profile
        if not isinstance(source, str):
            trace = trace if source is None else _set_aside(trace, source)
            return trace, trace, None
        routing = self._profile_file(source, scenario)
        if isinstance(routing, Trace):
            if self.digests[source] == self.digests.get(scenario.trace.file or ""):
                raise InputError(
                    f"{source} is both trace and profile, so policies would learn the future. Use a share."
                )
            return trace, replace(routing, profile=np.ones(routing.requests, bool)), None
        return trace, trace, routing

    def _profile_file(self, source: str, scenario: Scenario) -> Trace | np.ndarray:
        routing, model = self.read(_read_routing, source), scenario.model
        if isinstance(routing, Trace):
            return self._fitted(source, model)
        if np.shape(routing) != (model.layers, model.experts):
            raise InputError(f"{source} is not a trace, or a load table of {model.layers} × {model.experts} experts.")
        return routing


def _synthetic_size(scenario: Scenario) -> tuple[int, int, int]:
    """Requests, and each one's prompt and decode tokens. What the scenario leaves out never passes a limit."""
    from moesim.trace.synth import most_tokens

    model, wish, workload = scenario.model, scenario.trace.synthetic, scenario.workload
    _, longest_prompt = ends(workload.prompt_tokens or 64)
    _, longest_output = ends(workload.output_tokens or 128)
    prompt = wish.prompt_tokens if wish.prompt_tokens is not None else min(longest_prompt, 512)
    decode = wish.decode_tokens or min(max(longest_output, 128), 512)
    limit = most_tokens(model.layers, model.top_k)
    if wish.requests:
        room = limit // wish.requests
        decode = wish.decode_tokens or max(min(decode, max(room - prompt, room // 2 * (not wish.prompt_tokens))), 1)
        return wish.requests, wish.prompt_tokens or max(min(prompt, room - decode), 0), decode
    wanted = workload.requests or max(workload.concurrency or 1, DEFAULT_ARRIVALS if workload.arrivals else 12)
    most = min(_SYNTHETIC_IDS // (model.layers * model.top_k), limit) // (prompt + decode)
    return max(4, min(-(-4 * wanted // 3), most)), prompt, decode  # a quarter become the profile


def _fit(trace: Trace, model: Model) -> Trace:
    for what, has, needs in (("layers", trace.layers, model.layers), ("top_k", trace.top_k, model.top_k)):
        if has != needs:
            raise InputError(
                f"it has {what} = {has}, and the model has {needs}. Name the model that made it, set `model.{what}`, "
                "or take only its statistics with `trace: {like: FILE}`."
            )
    if trace.experts_known and trace.experts != model.experts:
        raise InputError(f"it has {trace.experts} experts a layer, and the model has {model.experts}. Check `model`.")
    return trace if trace.experts_known else trace.with_experts(model.experts)


def _set_aside(trace: Trace, share: float) -> Trace:
    """Mark the first requests as the profile. A trace of one request gives its first tokens."""
    if share and trace.requests == 1 and trace.tokens > 1:
        cut = int(np.clip(round(share * trace.tokens), 1, trace.tokens - 1))
        prompts = np.array([min(trace.prompt_tokens[0], cut), max(trace.prompt_tokens[0] - cut, 0)])
        bounds = np.array([0, cut, trace.tokens])
        return replace(trace, bounds=bounds, prompt_tokens=prompts, profile=np.array([True, False]))
    count = np.clip(round(share * trace.requests), share > 0, trace.requests - 1)
    return replace(trace, profile=np.arange(trace.requests) < count)


def _tuning_requests(trace: Trace) -> np.ndarray:
    """`[requests]`: the profile requests that have signals, if only some do; else every second one."""
    with_signals = trace.profile.copy()
    for signal in trace.signals.values():
        with_signals &= signal.covered[trace.bounds[1:] - 1]
    if 0 < with_signals.sum() < trace.profile.sum():
        return with_signals
    return trace.profile & (trace.profile.cumsum() % 2 == 1)


def _read_routing(path: Path) -> Any:
    """A trace, a load table or saved statistics."""
    from moesim.trace.synth import load_like  # it is slow to load

    if is_torch_file(path):  # simulating never imports torch
        raise InputError(f"{path}: this needs torch. Convert it with `moesim trace import {path.name} -o loads.json`.")
    return load_like(path)


def _read_placement(path: Path) -> dict[str, Any]:
    from moesim.trace.importers import load_expert_map  # it is slow to load

    return {"physical_to_logical_map": load_expert_map(path).astype(int).tolist()}
