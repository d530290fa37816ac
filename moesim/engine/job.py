"""All that one run is given, and whether its policies can work with that."""

from dataclasses import dataclass, replace

from moesim.engine.requests import Schedule
from moesim.errors import Infeasible
from moesim.policies.history import History
from moesim.policies.registry import Choice
from moesim.system.deployment import Workload
from moesim.system.system import System
from moesim.trace import Trace


@dataclass(frozen=True)
class Job:
    system: System
    workload: Workload
    trace: Trace
    profile: History
    choices: dict[str, Choice]  # one of each kind
    seed: int = 0
    schedule: Schedule | None = None
    timeline: bool = False
    pool_choices: tuple[dict[str, Choice], ...] = ()  # what each of the system's pools has in place of those

    def rerouted(self) -> "Job":
        """The job that its routing policy stands for, if that rewrites the trace beforehand."""
        routing = self.choices["routing"].make()
        if (trace := routing.rewrite(self.trace)) is self.trace:
            return self
        system = replace(self.system, model=self.system.model.model_copy(update={"top_k": trace.top_k}))
        return replace(self, system=system, trace=trace, profile=self.profile.rewritten(routing.rewrite))


def check_needs(job: Job) -> None:
    """Refuse a policy that needs something which the trace or the profile lacks."""
    trace = job.trace
    if job.system.rebalance and job.system.rebalance.trigger == "variance" and not job.profile.shares_variance(trace):
        raise Infeasible(
            "`rebalance.trigger: variance` needs the routers' variance, for the trace and its own profile. "
            "Record both with one `moesim capture --profile`, or use `trigger: ids`."
        )
    for own in job.pool_choices or ({},):
        _check_bounds(job.choices | own)
        _check_data(job, job.choices | own)


def _check_bounds(choices: dict[str, Choice]) -> None:
    changing = [choice for choice in choices.values() if choice.make().lossy]
    changing += [choices["batching"]] * choices["batching"].make().holds_back
    for choice in (choices["cache"], choices["prefetch"]) if changing else ():
        if choice.make().bound:
            raise Infeasible(
                f"{choice.kind} `{choice.name}` reads the future from the trace, and {changing[0].kind} "
                f"`{changing[0].name}` changes it. Give each its own entry under `policies`."
            )


def _check_data(job: Job, choices: dict[str, Choice]) -> None:
    trace = job.trace
    for choice in choices.values():
        policy = choice.make()
        if policy.needs_profile() and not job.profile:
            raise Infeasible(
                f"{choice.kind} `{choice.name}` learns from profile requests, and there are none. "
                "Add `profile: 25%` to set some of the trace's aside, or `profile: FILE`."
            )
        for name in policy.signals():
            signal = trace.signals.get(name)
            if signal is None:
                has = f"it has {', '.join(sorted(trace.signals))}" if trace.signals else "it has expert ids only"
                raise Infeasible(
                    f"{choice.kind} `{choice.name}` needs the signal '{name}', which the trace lacks ({has}). "
                    "Record a trace with `moesim capture`, or choose another policy."
                )
            if not covers(trace, name):
                raise Infeasible(
                    f"{choice.kind} `{choice.name}` needs the signal '{name}', which some replayed requests lack. "
                    "A capture stores none for the requests that it fitted on, so remove `profile` to keep its own."
                )


def covers(trace: Trace, signal: str) -> bool:
    """Whether a signal has values for every replayed decode token."""
    return bool(trace.signals[signal].covered[trace.tokens_of(~trace.profile) & trace.decode].all())
