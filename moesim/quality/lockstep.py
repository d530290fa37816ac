"""Many simulations go through their steps together, so that one forward pass of the model serves them all.

As each router fires, every simulation is given its choice, and returns the experts that are to run.
"""

from collections.abc import Callable, Sequence
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from moesim.engine import Fleet, Job
from moesim.errors import Infeasible, InputError
from moesim.models.bayes.gates import Gates
from moesim.models.capture.layouts import Routing
from moesim.models.capture.routers import Call, intercept, watch
from moesim.quality.packed import Packed, Piece
from moesim.trace import NO_EXPERT, Trace

NO_TARGET = -1
LOSS, KL, CORRECT, EXPERTS = range(4)  # the columns of `metrics`, each for one row of the trace
_EXACT_TOKENS = 1024  # in one pass of the exact model
_LEAST_AGREEMENT = 0.8  # of its experts with the trace's; rounding alone leaves 97% or more


class LiveShard:
    """A simulation that stops at each router for the real model. It fills `metrics` `[the trace's tokens, 4]`."""

    def __init__(self, job: Job, metrics: np.ndarray) -> None:
        self.run, self.metrics = Fleet(job, live=True), metrics
        assert self.run.rerouter
        self.rerouter, self._routers = self.run.rerouter, self.run.routers()
        self.failure: Infeasible | None = None
        self.reached: dict[int, int] = {}  # by request of the trace: how many of its tokens the model has seen
        self.advance()

    def advance(self) -> None:
        """Go on until the next router fires."""
        try:
            self.running = next(self._routers, None) is not None
        except Infeasible as reason:
            self.running, self.failure = False, reason


class Scorer:
    """Scores a model's output on the decode tokens of some requests of a trace.

    `targets` `[tokens]` is what each should predict. `on_scored` is called with each count of tokens scored.
    """

    def __init__(
        self, packed: Packed, trace: Trace, targets: np.ndarray, requests: np.ndarray, on_scored: Callable[[int], None]
    ) -> None:
        self.packed, self.trace, self.targets, self.on_scored = packed, trace, targets, on_scored
        self.gates, self.decode = Gates(packed.model), trace.decode
        self.scored = self.decode & trace.tokens_of(requests) & (targets != NO_TARGET)
        if not self.scored.any():
            raise InputError("No replayed request has two decode tokens, so none can be scored. Capture longer ones.")
        self._place = self.scored.cumsum() - 1  # of a scored row in `_exact`
        self._exact: np.ndarray | None = None  # [scored tokens, outputs] log-probabilities, on disk
        self.exact_metrics = self.blank_metrics()
        self._run_exact(np.flatnonzero(requests).tolist())

    def blank_metrics(self) -> np.ndarray:
        return np.zeros((self.trace.tokens, 4))

    @torch.inference_mode()
    def drive(self, shards: Sequence[LiveShard]) -> None:
        """Run the shards to their ends."""
        while shards := [shard for shard in shards if shard.running]:
            self._step(shards)

    def _step(self, shards: list[LiveShard]) -> None:
        # Prompts that arrive as KV cache go first, with exact routing.
        prefixes, routed = zip(*(self._pieces(shard) for shard in shards), strict=True)
        pieces = [piece for each in (*prefixes, *routed) for piece in each]
        rows = np.concatenate([piece.rows for piece in pieces])
        ends = np.cumsum([0, *(len(shard.rerouter.rows) for shard in shards)])
        ends += len(rows) - ends[-1]
        spans = [slice(*span) for span in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True)]
        rescaled, experts = np.ones(len(rows), bool), np.zeros(len(rows))
        for shard, span in zip(shards, spans, strict=True):
            rescaled[span] = shard.rerouter.routing.rescales

        def visit(layer: int, call: Call, routing: Routing) -> Routing:
            ids, weights = routing.ids.cpu().numpy(), routing.weights.float().cpu().numpy()
            weights = weights / weights.sum(axis=1, keepdims=True).clip(1e-30)
            signals = self.gates.signals(layer, call, routing)
            ran, bits = ids.copy(), np.zeros_like(ids)
            for shard, span in zip(shards, spans, strict=True):
                if shard.running:
                    rerouter = shard.rerouter
                    rerouter.supply(layer, ids[span], weights[span], {name: s[span] for name, s in signals.items()})
                    shard.advance()
                    if not shard.failure:
                        ran[span], bits[span] = rerouter.ran, rerouter.bits
            experts[:] += (ran != NO_EXPERT).sum(axis=1) / self.trace.layers
            return self.gates.changed(layer, call, routing, ran, rescaled, bits)

        wanted = np.flatnonzero(self.scored[rows])
        with watch(self.gates.routers, visit), self.gates.quantised_copies():
            logits = self.packed(pieces, wanted)
        metrics = np.zeros((len(rows), 4))
        metrics[wanted] = self._metrics(logits, rows[wanted], experts[wanted])
        for shard, span in zip(shards, spans, strict=True):
            shard.metrics[rows[span]] = metrics[span]

    def _pieces(self, shard: LiveShard) -> tuple[list[Piece], list[Piece]]:
        """The prefixes that the model has not seen, as of a prefilled request; and the tokens of the shard's step."""
        step, bounds = shard.rerouter, self.trace.bounds
        prefixes, pieces = [], []
        for rows in np.split(step.rows, np.flatnonzero(np.diff(step.requests)) + 1):
            request = int(bounds.searchsorted(rows[0], "right")) - 1
            first, end = bounds[request : request + 2].tolist()
            if (reached := shard.reached.get(request, 0)) < rows[0] - first:
                prefixes.append(Piece((shard, request), reached, np.arange(first + reached, rows[0]), end - first))
            pieces.append(Piece((shard, request), int(rows[0]) - first, rows, end - first))
            shard.reached[request] = pieces[-1].stop
        return prefixes, pieces

    @torch.inference_mode()
    def _run_exact(self, requests: list[int]) -> None:
        trace, bounds, pieces = self.trace, self.trace.bounds.tolist(), []
        if len(self.gates.routers) != trace.layers:
            raise _other_model(f"it has {len(self.gates.routers)} MoE layers, and the trace has {trace.layers}")
        for request in requests:
            first, end = bounds[request : request + 2]
            for start in range(first, end, _EXACT_TOKENS):
                rows = np.arange(start, min(start + _EXACT_TOKENS, end))
                pieces.append(Piece(request, start - first, rows, end - first))
        passes = np.cumsum([len(piece.rows) for piece in pieces]) // _EXACT_TOKENS
        for number in np.unique(passes):
            self._exact_pass([pieces[index] for index in np.flatnonzero(passes == number)])

    def _exact_pass(self, pieces: list[Piece]) -> None:
        rows, chosen = np.concatenate([piece.rows for piece in pieces]), []
        wanted = np.flatnonzero(self.scored[rows])
        with intercept(self.gates.routers, lambda _layer, _inputs, routing: chosen.append(routing.ids.cpu().numpy())):
            logits = self.packed(pieces, wanted)
        ids, traced = np.stack(chosen, 1), self.trace.ids[rows]
        agreement = (ids[..., None] == traced[..., None, :]).any(axis=3).mean()
        if ids.shape != traced.shape or agreement < _LEAST_AGREEMENT:
            raise _other_model(f"it picks {ids.shape[2]} experts, of which the trace has {agreement:.0%}")
        if self._exact is None:
            with TemporaryFile() as file:
                self._exact = np.memmap(file, np.float16, shape=(int(self.scored.sum()), logits.shape[1]))
        rows = rows[wanted]
        self._exact[self._place[rows]] = logits.float().log_softmax(-1).clamp(min=-1e4).half().cpu().numpy()
        self.exact_metrics[rows] = self._metrics(logits, rows, np.full(len(rows), ids.shape[2]))
        self.exact_metrics[rows, KL] = 0

    def _metrics(self, logits: Tensor, rows: np.ndarray, experts: np.ndarray) -> np.ndarray:
        assert self._exact is not None
        logs, targets = logits.float().log_softmax(-1).cpu(), torch.as_tensor(self.targets[rows]).long()
        exact = torch.as_tensor(self._exact[self._place[rows]]).float().log_softmax(-1)  # which undoes most rounding
        loss, kl = -logs[torch.arange(len(rows)), targets], (exact.exp() * (exact - logs.clamp(min=-1e4))).sum(-1)
        self.on_scored(len(rows))
        return np.stack([loss, kl, logs.argmax(-1) == targets, experts], 1)


def _other_model(cause: str) -> InputError:
    return InputError(f"This is not the model, or the data, that made the trace: {cause}. Check --model.")
