"""Recording a model's forward passes, and cutting them into requests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moesim.errors import InputError
from moesim.forecast import Posterior
from moesim.models.capture.assemble import LOOK_AHEADS, Request, assemble
from moesim.models.capture.layouts import Routing
from moesim.models.capture.routers import Call, Scoring, find_routers, shares, watch
from moesim.trace import Provenance, Trace


@contextmanager
def record(model: nn.Module, routers: Sequence[nn.Module] | None = None) -> Iterator["Recorder"]:
    """Record every call of `model` in the block.

        with record(model) as recorder:
            model.generate(**batch, max_new_tokens=64)
        save_trace(recorder.trace(), "mine.safetensors")

    `routers` are the modules that return each MoE layer's `(logits, weights, ids)`, if `find_routers` misses them.
    """
    recorder = Recorder(model, routers or find_routers(model))
    with (
        watch(recorder.routers, recorder._see),
        model.register_forward_pre_hook(recorder._begin_pass, with_kwargs=True),
        model.register_forward_hook(recorder._end_pass),
    ):
        yield recorder


@dataclass
class _Pass:
    """One call of the model."""

    given: Tensor | None  # its first argument: token ids [batch, length], or anything else
    mask: Tensor | None  # [batch, length so far] zero at padding
    cache: Any
    repeated: int = 0  # leading tokens of each row that earlier calls recorded
    fired: list[tuple[int, Call, dict[str, Tensor]]] = field(default_factory=list)  # each array [rows, ...]


class Recorder:
    """Each row of a call of the model starts a request, unless it continues a cache or adds a token to the last.

    The first call holds the prompts. But a lone call with no cache, as in scoring a text, is all decode tokens.
    """

    def __init__(self, model: nn.Module, routers: Sequence[nn.Module]) -> None:
        self.model, self.routers = model, routers
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self.end_tokens = [] if ends is None else np.atleast_1d(ends).tolist()  # a request stops before any of these
        self._requests: list[Request] = []
        self._passes: list[dict[str, Tensor]] = []  # of the batch under way, each array [batch, length, ...]
        self._current: _Pass | None = None
        self._scorings: list[Scoring] = []
        self._keys: Tensor | None = None
        self._generating = False  # the last call was handed a cache, so it held a prompt even if none follows
        self._held = False

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Take the calls in this block as steps of the same requests, for a model that keeps its own cache."""
        self._end_batch()
        self._held = True
        try:
            yield
        finally:
            self._held = False
        self._end_batch()

    def take(self) -> list[Request]:
        """The requests so far, which the recorder then forgets."""
        self._end_batch()
        requests, self._requests = self._requests, []
        return requests

    def trace(
        self,
        forecasts: bool = True,
        provenance: Provenance | None = None,
        pool_variance: bool = False,
        profile: int = 0,
        posteriors: Sequence[Posterior] = (),
    ) -> Trace:
        """The requests so far. The first `profile` are the profile, or else half. Forecasts need two in it."""
        self._end_batch()
        if not self._requests:
            raise InputError("Nothing was recorded. Call the model, or its generate(), inside the `with` block.")
        config: dict[str, Any] = getattr(getattr(self.model, "config", None), "to_dict", dict)()
        provenance = provenance or Provenance(model=type(self.model).__name__, config=config)
        gates = gate_weights(self.routers) if forecasts else None
        return assemble(
            self._requests, gates, provenance, pool_variance, profile=profile, posteriors=posteriors or None
        )

    def _begin_pass(self, _model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            raise InputError("Padding cannot be told from this attention mask. Generate with the default cache.")
        firsts = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args, *kwargs.values())
        given = next((each for each in firsts if isinstance(each, Tensor)), None)
        cache = _cache_among(kwargs)
        self._current = _Pass(given, mask, cache)
        if cached := _cached_tokens(cache):
            recorded = sum(each["real"].shape[1] for each in self._passes)
            if self._passes and (cached != recorded or _newest_keys(cache) is not self._keys):
                raise InputError(
                    "The cache changed between steps, as in beam search or assisted decoding. Turn it off."
                )
        elif given is not None and self._is_one_token_longer(given):
            self._current.repeated = given.shape[1] - 1
        elif not self._held:
            self._end_batch()

    def _is_one_token_longer(self, given: Tensor) -> bool:
        """Generating without a cache feeds the whole text again at each step."""
        if given.ndim != 2 or not self._passes or any("token_ids" not in each for each in self._passes):
            return False
        return torch.equal(torch.cat([each["token_ids"] for each in self._passes], 1), given[:, :-1].cpu())

    def _see(self, layer: int, call: Call, routing: Routing) -> None:
        if self._current is not None:
            # The copies are safe from whatever the model goes on to do in place.
            arrays = {"inputs": call.inputs, **routing._asdict()}
            self._current.fired.append((layer, call, {name: part.detach().clone() for name, part in arrays.items()}))

    def _end_pass(self, _model: nn.Module, _args: tuple, output: Any) -> None:
        done, self._current = self._current, None
        assert done is not None
        self._generating = done.cache is not None
        self._keys = _newest_keys(_cache_among(output) if done.cache is None else done.cache)
        _check_fired([layer for layer, _, _ in done.fired], len(self.routers))
        _, calls, layers = zip(*done.fired, strict=True)
        arrays = {name: _stack([each[name] for each in layers]) for name in layers[0]}
        inputs = [each["inputs"] for each in layers]
        # A noisy router that is asked again must not change what the model goes on to sample.
        with torch.no_grad(), torch.random.fork_rng({each.device for each in inputs if each.is_cuda}):
            self._scorings = self._scorings or [call.scoring() for call in calls]
            arrays |= _next_gates(calls, inputs)
        rows, given = len(arrays["ids"]), done.given
        is_batch = given is not None and (given.shape[:2].numel() == rows or len(given) == rows)
        batch = len(given) if given is not None and given.ndim > 1 and is_batch else 1
        if given is not None and not given.is_floating_point() and given.numel() == rows:
            arrays["token_ids"] = given.flatten().cpu().clone()
        real = torch.ones(rows) if done.mask is None else done.mask[:, -(rows // batch) :]
        arrays["real"] = real.flatten().cpu() != 0
        self._passes.append(
            {name: _from(done.repeated, array.unflatten(0, (batch, -1))) for name, array in arrays.items()}
        )

    def _end_batch(self) -> None:
        passes, self._passes = self._passes, []
        if not passes:
            return
        names = [name for name in passes[0] if all(name in each for each in passes)]
        prompt = passes[0]["real"].shape[1] if len(passes) > 1 or self._generating else 0
        for row in range(len(passes[0]["real"])):
            arrays = {name: torch.cat([each[name][row] for each in passes]) for name in names}  # [length, ...]
            keep = arrays.pop("real")
            if prompt and "token_ids" in arrays:
                ends = torch.isin(arrays["token_ids"][prompt:], torch.tensor(self.end_tokens, dtype=torch.int64))
                keep[prompt:] &= ends.cumsum(0) == 0
            if keep.any():
                kept = {name: array[keep] for name, array in arrays.items()}
                self._requests.append(self._request(int(keep[:prompt].sum()), kept))

    def _request(self, prompt: int, arrays: dict[str, Tensor]) -> Request:
        """From arrays of `[tokens, layers, ...]`."""
        logits, first = arrays["logits"], max(prompt - 1, 0)
        if not logits.isfinite().all():
            raise InputError("A router returned logits that are not finite. Run the model in bfloat16 or float32.")
        scores = torch.stack([scoring(logits[first:, layer]) for layer, scoring in enumerate(self._scorings)], 1)
        request = {
            "prompt_tokens": torch.tensor([prompt]),
            "ids": arrays["ids"].int(),
            "weights": shares(arrays["weights"]),
            "scores": scores,
            "logits": logits.transpose(0, 1).float(),
            "inputs": arrays["inputs"].transpose(0, 1).half(),
        }
        for ahead in LOOK_AHEADS:
            guesses = torch.zeros_like(scores)  # the last layers have nothing ahead
            if ahead < len(self.routers):
                ids, weights = (arrays[f"{name}.{ahead}"][first:] for name in ("ids", "weights"))
                guesses[:, :-ahead].scatter_add_(2, ids.long().clamp(min=0), shares(weights))
            request[f"next_gate.{ahead}"] = guesses.half()
        if "token_ids" in arrays:
            request["token_ids"] = arrays["token_ids"].int()
        return {name: array.contiguous().numpy() for name, array in request.items()}


def _check_fired(layers: list[int], routers: int) -> None:
    if len(layers) > len(set(layers)) == routers:
        raise InputError(
            f"One call of the model fired its {routers} routers {len(layers)} times. It runs some layers more than "
            "once for a token, and a trace cannot say that two of its layers share their experts."
        )
    if layers != list(range(routers)):
        raise InputError(
            f"One call of the model fired {len(layers)} routers, not each of its {routers} once and "
            "in order. If a fused kernel bypasses them, as for MXFP4 weights, load the model dequantised."
        )


def _next_gates(calls: Sequence[Call], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """`ids.D` and `weights.D`, each `[rows, layers - D, k]`: what the router D layers on makes of a layer's input."""
    arrays = {}
    for ahead in (each for each in LOOK_AHEADS if each < len(calls)):
        guesses = []
        for layer, later in enumerate(calls[ahead:]):
            # ZAYA hands a state from router to router, and only the one for the next layer is known by now.
            known = {name: value for name, value in calls[layer + 1].kwargs.items() if name == "router_states"}
            guesses.append(later.again(inputs[layer], **known))
        arrays[f"ids.{ahead}"] = _stack([guess.ids for guess in guesses])
        arrays[f"weights.{ahead}"] = _stack([guess.weights for guess in guesses])
    return arrays


def gate_weights(routers: Sequence[nn.Module]) -> list[np.ndarray | None]:
    """Each router's first weight matrix, which is `[experts, hidden]` in a linear one, where it has one in memory."""
    owned = [[getattr(module, "weight", None) for module in router.modules()] for router in routers]
    weights = [next((w for w in each if isinstance(w, Tensor) and w.ndim == 2), None) for each in owned]
    return [None if w is None or w.is_meta else w.detach().float().cpu().numpy() for w in weights]


def _from(first: int, array: Tensor) -> Tensor:
    return array[:, first:].clone() if first else array  # a view would keep the repeated tokens in memory


def _cache_among(values: Any) -> Any:
    """The Hugging Face cache in a call's keywords or its output, whichever name this release gives it."""
    candidates = values.values() if isinstance(values, Mapping) else values if isinstance(values, tuple) else ()
    return next((each for each in candidates if hasattr(each, "get_seq_length")), None)


def _cached_tokens(cache: Any) -> int:
    """MiniMax's cache answers for its first layer, which is linear and counts none."""
    counting = (each for each in (cache, *getattr(cache, "layers", ())) if hasattr(each, "get_seq_length"))
    return int(next(filter(None, (each.get_seq_length() for each in counting)), 0))


def _newest_keys(cache: Any) -> Tensor | None:
    """Reordering or cropping a Hugging Face cache replaces this tensor. State-space and linear layers have none."""
    keys = (getattr(layer, "keys", None) for layer in reversed(getattr(cache, "layers", ())))
    return next((each for each in keys if each is not None), None)


def _stack(layers: Sequence[Tensor]) -> Tensor:
    """`[rows, layers, ...]` on the host, in one copy however many layers there are."""
    if len({part.shape for part in layers}) > 1:
        raise InputError(
            "The layers differ in their experts, top k or tokens. Record like ones: record(model, routers)."
        )
    return torch.stack([part.to(layers[0].device) for part in layers], 1).cpu()
