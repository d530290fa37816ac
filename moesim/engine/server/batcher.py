"""Asks a batching policy, before each step, which requests sit it out."""

from moesim.engine.server.scheduler import Scheduler
from moesim.engine.stage import Stage
from moesim.errors import InputError
from moesim.policies.batching.base import Batching, Ready


class Batcher:
    def __init__(self, policy: Batching, scheduler: Scheduler, stage: Stage) -> None:
        self.policy, self.scheduler, self.stage, self.step = policy, scheduler, stage, stage.plan.step
        self._began = 0.0  # the last step
        self.step.clear()  # of the tokens that warmed the caches

    def decide(self) -> None:
        """Call it between admitting and batching."""
        ready = self._ready()
        if not (requests := ready.requests):
            return
        chosen, self._began = set(self.policy.choose(ready)), ready.now
        if not chosen or not chosen.issubset(requests):
            raise InputError(f"batching `{self.policy.name}` must choose at least one of the requests that are ready.")
        self.scheduler.waits[requests] = [request not in chosen for request in requests]

    def _ready(self) -> Ready:
        scheduler, step, now, tokens = self.scheduler, self.step, self.stage.now, self.step.tokens
        decoding, prefilling = scheduler.admitted()
        left = scheduler.decodes_from[prefilling] - scheduler.position[prefilling]
        return Ready(
            now=now,
            decoding=decoding.tolist(),
            prompts=dict(zip(prefilling.tolist(), left.tolist(), strict=True)),
            room=scheduler.max_batch_tokens * len(scheduler.places),
            seconds=now - self._began if tokens else 0.0,
            owners=step.requests[:tokens].copy(),
            ids=step.ids[:tokens].copy(),
            decoded=step.decoding,
        )
