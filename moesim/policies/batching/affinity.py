from collections.abc import Iterable
from math import inf

from pydantic import PositiveInt

from moesim.policies.base import Usage
from moesim.policies.batching._groups import LAYERS, MOST_GROUPED, MOST_TOKENS, Groups
from moesim.policies.batching._step_times import StepTimes
from moesim.policies.batching.base import Batching, Ready
from moesim.system.spec import Time


class Affinity(Batching):
    """Runs together the requests that want the same experts, so that one copy serves them all.

    A prompt wants most experts, so prompts wait for each other while that saves more in copies than the smaller decode
    batch loses. Decoding requests are split into groups with like routing, which take turns with the cache, if a
    rehearsal on their last tokens is quicker that way. Both rules use only the steps that have ended, and neither acts
    for less than a tenth of the time. Waiting lengthens TTFT and the slowest tokens, though requests end sooner.
    TensorRT-LLM can hold prompts back too, for a number of steps that is given.

    No request sits out more than `patience` steps in a row, nor a step that starts after it has waited for `max_wait`.
    Where no expert is offloaded, it is `fifo`.
    """

    name = "affinity"

    patience: PositiveInt = 32
    max_wait: Time | None = None

    def usage(self) -> Usage:
        """Each step counts its experts against the caches. A round's rehearsals pass over the recent tokens."""
        model, batch = self.cluster.system.model, self.cluster.batch
        if not self.worlds or batch == 1:
            return Usage()
        looked_at = min(LAYERS / model.layers, 1) * (batch <= MOST_GROUPED)
        rehearsals = looked_at * batch * model.experts * (5 * MOST_TOKENS + 3 * batch) / self.patience
        return Usage((4 + len(self.worlds)) * model.experts + rehearsals, 2 * model.top_k)

    def start(self) -> None:
        self._step = 0
        self._since_step: dict[int, int] = {}  # for each request that waits
        self._since_time: dict[int, float] = {}
        if self.worlds:
            slots = sum(world.slots for world in self.worlds) // self.cluster.system.parallel.experts
            self._times = StepTimes(self.worlds)
            self._groups = Groups(self.worlds[0], slots, self._times, self.patience)

    def choose(self, ready: Ready) -> Iterable[int]:
        if not self.worlds:
            return ready.requests
        self._step += 1
        waiting = self._waiting(ready)
        self._since_step = {request: self._since_step.get(request, self._step) for request in waiting}
        self._since_time = {request: self._since_time.get(request, ready.now) for request in waiting}
        return [request for request in ready.requests if request not in waiting]

    def _waiting(self, ready: Ready) -> set[int]:
        if len(ready.requests) == 1:
            self._times.skip()
            return set()
        self._times.learn(ready, self._step)
        self._groups.learn(ready)
        longest = inf if self.max_wait is None else self.max_wait
        due = {request for request, step in self._since_step.items() if self._step - step >= self.patience}
        due |= {request for request, time in self._since_time.items() if ready.now - time >= longest}
        waiting = self._groups.resting(ready.decoding, self._step, self._since_step)
        if due.isdisjoint(ready.prompts) and self._times.prompts_should_wait(ready, self.patience):
            waiting |= ready.prompts.keys()
        return waiting - due
