"""What the coming layers will ask for, for the policies that are bounds. It is found by rehearsing the scheduler."""

import numpy as np

from moesim.compiled import compiled
from moesim.engine.server.scheduler import Scheduler
from moesim.policies.step import Step
from moesim.policies.view import NEVER, Future


def rehearse(future: Future, scheduler: Scheduler, step: Step) -> None:
    """Have `future` hold every step to come, using `step` to do so.

    In a closed loop, batches do not depend on time, so this is exact. With arrivals it covers the requests that have
    arrived, and must be done again when another does.
    """
    twin, (_, layers, top_k) = scheduler.rehearsal(), step.ids.shape
    tokens = scheduler.tokens_to_come
    bounds, keys = np.zeros((tokens + 1) * layers + 2, np.int64), np.empty(tokens * layers * top_k + 1, np.int32)
    moments = _list_accesses(twin, step, np.zeros(len(future.next_use) // layers + 1, np.uint8), bounds, keys)
    bounds[moments:][: layers + 2] = bounds[moments]
    future.assign(moment=-1, bounds=bounds, accessed=keys)
    future.following, future.then = np.empty((2, bounds[moments]))
    future.next_use[:] = future.remoteness[:] = NEVER
    _look_back(future, moments)


@compiled
def _list_accesses(twin: Scheduler, step: Step, used: np.ndarray, bounds: np.ndarray, keys: np.ndarray) -> int:
    """Return the number of moments, each of which is one layer of one step."""
    moment, count, experts = 0, 0, len(used) - 1  # the last of `used` takes NO_EXPERT
    twin.admit()
    while twin.decoding + twin.prefilling:
        twin.batch(step)
        step.fetch(0, step.tokens)
        for layer in range(step.ids.shape[1]):
            for token in range(step.tokens):
                for expert in step.ids[token, layer]:
                    used[expert] = True
            for expert in range(experts):
                keys[count], count, used[expert] = layer * experts + expert, count + used[expert], False
            moment += 1
            bounds[moment] = count
        twin.advance(step)
        twin.admit()
    return moment


@compiled
def _look_back(future: Future, moments: int) -> None:
    for moment in range(moments - 1, -1, -1):
        for access in range(future.bounds[moment], future.bounds[moment + 1]):
            key = future.accessed[access]
            future.following[access], future.then[access] = future.next_use[key], future.remoteness[key]
            future.next_use[key] = moment
            future.remoteness[key] = moment + 0.5 / (1 + future.following[access] - moment)
