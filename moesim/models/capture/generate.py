"""Capturing a Hugging Face model: generate in batches, keep each request as it finishes, then make the trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress

from moesim.errors import InputError
from moesim.forecast import Posterior
from moesim.models.capture.assemble import Request, assemble
from moesim.models.capture.parts import Part
from moesim.models.capture.pretrained import Pretrained, brief
from moesim.models.capture.prose import prose_tokens
from moesim.models.capture.recorder import gate_weights, record
from moesim.models.capture.routers import find_routers
from moesim.models.device import describe_device
from moesim.models.prompts import Prompt, Sampling
from moesim.trace import Provenance, Trace

_SEES_PADDING = ("minimax",)  # transformers loses its mask after the prompt, if the first layer is linear
_FITTED_TOKENS = 512  # the last of each text of prose; any before them are a long system message


class Capture:
    """A capture whose finished requests lie in `folder`. One with the same settings goes on from them."""

    def __init__(
        self,
        pretrained: Pretrained,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        folder: Path,
        forecasts: bool = True,
        hidden: bool = False,
    ) -> None:
        self.pretrained, self.sampling = pretrained, sampling
        self.prompts = [
            pretrained.encode(each, sampling.new_tokens, sampling.chat, sampling.system) for each in prompts
        ]
        gates = gate_weights(find_routers(pretrained.model))
        self._gates, self._layers, self._keeps_inputs = gates if forecasts else None, len(gates), forecasts or hidden
        # A part is named for all that decides its contents, so one from other settings is never mistaken for it.
        weights = [sha256(gate.tobytes()).hexdigest() for gate in gates if gate is not None]
        settings = repr((pretrained.config, pretrained.revision, pretrained.model.dtype, weights, self._keeps_inputs))
        settings += repr((sampling.new_tokens, sampling.temperature, sampling.seed))
        digests = [sha256(f"{settings}{tokens}".encode()).hexdigest()[:16] for tokens in self.prompts]
        self.parts = [Part(folder / f"{index:05}-{digest}.safetensors") for index, digest in enumerate(digests)]

    @property
    def most_inputs(self) -> tuple[int, int, int]:
        """`[tokens, layers, width]` of the routers' inputs, if no request ends early."""
        tokens = sum(len(prompt) + self.sampling.new_tokens - 1 for prompt in self.prompts)
        return tokens, self._layers, self.pretrained.model.get_input_embeddings().weight.shape[1]

    def generate(self, progress: Progress) -> None:
        """Record the requests that are not yet finished."""
        steps = self.sampling.new_tokens
        waiting = [index for index, part in enumerate(self.parts) if not part.is_whole()]
        finished = len(self.parts) - len(waiting)
        self.parts[0].path.parent.mkdir(parents=True, exist_ok=True)  # a bad path should not wait for the first batch
        unused = () if self._keeps_inputs else ("inputs", "logits")
        task = progress.add_task("Generating", total=len(self.parts) * steps, completed=finished * steps)
        for batch in self._batches(self.prompts, waiting):
            torch.manual_seed(int(np.random.SeedSequence([self.sampling.seed, batch[0]]).generate_state(1)[0]))
            prompts, step = [self.prompts[index] for index in batch], partial(progress.advance, task, len(batch))
            for index, request in zip(batch, self._record(prompts, self.sampling, step), strict=True):
                self.parts[index].write({name: array for name, array in request.items() if name not in unused})
            finished += len(batch)
            progress.update(task, completed=finished * steps)

    def trace(
        self,
        progress: Progress,
        name: str,
        data: str,
        command: str,
        pool_variance: bool = False,
        keep_loops: bool = False,
        profile: int = 0,
    ) -> Trace:
        """The finished requests, in the order of their prompts. The first `profile` prompts are the profile."""
        parts = [part for part in self.parts if part.is_whole()]
        if not parts:
            raise InputError(
                f"{self.parts[0].path.parent}: no request has finished with these settings. "
                "Repeat the interrupted command's options, or leave out --partial."
            )
        profiled = sum(part.is_whole() for part in self.parts[:profile])
        if profile and profiled in (0, len(parts)):
            raise InputError("The finished requests are all from one of --profile and --prompts. Leave out --partial.")
        model = self.pretrained.model
        notes = {"dtype": str(model.dtype).removeprefix("torch."), "prompts": len(self.parts)}
        posteriors = None
        if self._gates is not None:
            notes["familiar"] = "the profile" if profile else "built-in prose"
            posteriors = None if profile else self._prose_posteriors(progress)
        provenance = Provenance(
            model=name,
            revision=self.pretrained.revision,
            data=data,
            device=describe_device(model.device),
            seed=self.sampling.seed,
            command=command,
            config=self.pretrained.config,
            notes=notes,
        )
        track = partial(progress.track, description="Forecasting")
        return assemble(parts, self._gates, provenance, pool_variance, track, not keep_loops, profiled, posteriors)

    def _prose_posteriors(self, progress: Progress) -> Iterable[Posterior]:
        """Each router's, fitted as it is asked for, since a wide model's are large."""
        texts = prose_tokens(self.pretrained, self.sampling.chat, self.sampling.system)
        reading, inputs = replace(self.sampling, new_tokens=1, temperature=0), []  # [texts][layers, tokens, hidden]
        for batch in progress.track(list(self._batches(texts, range(len(texts)))), description="Reading prose"):
            inputs += [request["inputs"] for request in self._record([texts[index] for index in batch], reading)]
        return (
            Posterior.fit(np.concatenate([each[layer, -_FITTED_TOKENS:] for each in inputs], dtype=np.float32))
            for layer in range(self._layers)
        )

    def _batches(self, prompts: list[list[int]], wanted: Iterable[int]) -> Iterator[list[int]]:
        """Longest first: there is little padding, and a lack of memory shows at once."""
        alike = self.pretrained.model.config.model_type in _SEES_PADDING
        ordered = sorted(wanted, key=lambda index: -len(prompts[index]))
        for _, group in groupby(ordered, lambda index: alike and len(prompts[index])):
            while batch := list(islice(group, self.sampling.batch_size)):
                yield batch

    def _record(
        self, prompts: list[list[int]], sampling: Sampling, step: Callable[[], None] = lambda: None
    ) -> list[Request]:
        model = self.pretrained.model
        with record(model) as recorder, model.register_forward_hook(lambda *_: step()):
            try:
                model.generate(**generation_arguments(self.pretrained, prompts, sampling))
            except torch.OutOfMemoryError as error:
                raise InputError(f"A batch of {len(prompts)} does not fit the device. Lower --batch-size.") from error
            except InputError:
                raise
            except Exception as error:  # the model's code can fail in any way
                raise InputError(
                    f"{type(model).__name__} failed to generate: {brief(error)}. Check that it runs in this release "
                    "of transformers, or try --dtype float32 or --batch-size 1."
                ) from error
        return recorder.take()


def generation_arguments(pretrained: Pretrained, prompts: list[list[int]], sampling: Sampling) -> dict[str, Any]:
    """For `generate`: the prompts padded on the left, and one sequence each from a plain cache."""
    width, pad = max(map(len, prompts)), pretrained.tokenizer.pad_token_id or 0
    device = pretrained.model.device
    arguments = {
        "input_ids": torch.tensor([[pad] * (width - len(tokens)) + tokens for tokens in prompts], device=device),
        "attention_mask": torch.tensor([[0] * (width - len(t)) + [1] * len(t) for t in prompts], device=device),
        "max_new_tokens": sampling.new_tokens,
        "max_length": None,
        "pad_token_id": pad,
        "num_beams": 1,
        "num_return_sequences": 1,
        "use_cache": True,
        "cache_implementation": None,
    }
    if sampling.temperature is not None:
        greedy = sampling.temperature < 1e-4  # dividing by less would overflow
        arguments |= {"do_sample": False} if greedy else {"do_sample": True, "temperature": sampling.temperature}
    return arguments
