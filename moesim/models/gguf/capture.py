"""Capturing a GGUF file: its requests one at a time, through llama.cpp."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np

from moesim.errors import InputError, located
from moesim.forecast import choose_profile
from moesim.models.prompts import Prompt, Sampling
from moesim.system.model import Model
from moesim.system.readers.gguf_header import first_part, read_header
from moesim.system.readers.gguf_model import read_gguf
from moesim.system.readers.tensors import DENSE
from moesim.trace import Provenance, Trace
from moesim.trace.loops import without_loops

if TYPE_CHECKING:
    from moesim.models.gguf.llama_cpp import Gguf

_TEMPERATURE = 0.8  # llama.cpp's, for a file that states none


@dataclass(frozen=True)
class GgufCapture:
    path: Path
    sampling: Sampling
    keep_loops: bool = False

    def trace(
        self, prompts: Sequence[Prompt], about: Provenance, track: Callable[[range], Iterable[int]] = iter
    ) -> Trace:
        """After Ctrl-C, it is of the requests that were finished."""
        with located(self.path):
            metadata, tensors = read_header(self.path)
            architecture = metadata.get("general.architecture")
            experts, top_k = (metadata.get(f"{architecture}.expert{name}_count") for name in ("", "_used"))
            if not (isinstance(experts, int) and isinstance(top_k, int) and experts > 1):
                raise InputError(DENSE)
        config: dict[str, Any] = {}
        with suppress(InputError):  # a capture does not need the model's size
            config = Model.model_validate({"name": self.path.name, **read_gguf(metadata, tensors)}).config
        stated = metadata.get("general.sampling.temp", _TEMPERATURE)
        requests = self._record(
            prompts, top_k, stated if self.sampling.temperature is None else self.sampling.temperature, track
        )
        prompt_tokens, token_ids, ids = zip(*requests, strict=True)
        trace = Trace.from_requests(
            list(ids),
            experts,
            prompt_tokens=np.array(prompt_tokens),
            profile=choose_profile(len(ids), self.sampling.seed),
            token_ids=np.concatenate(token_ids).astype(np.int32),
            provenance=replace(
                about, model=self.path.name, device="CPU, llama.cpp", seed=self.sampling.seed, config=config
            ),
        )
        trace, note = (trace, "") if self.keep_loops else without_loops(trace)
        return replace(
            trace,
            provenance=replace(trace.provenance, notes={"prompts": len(prompts)} | ({"loops": note} if note else {})),
        )

    def _record(
        self, prompts: Sequence[Prompt], top_k: int, temperature: float, track: Callable[[range], Iterable[int]]
    ) -> list[tuple[int, np.ndarray, np.ndarray]]:
        from moesim.models.gguf.llama_cpp import loaded  # after the file is checked, since the extra may be missing

        requests: list[tuple[int, np.ndarray, np.ndarray]] = []
        with loaded(first_part(self.path)) as model, _interruption() as interrupted:
            encoded = [self._encode(model, each) for each in prompts]
            model.start(max(map(len, encoded)) + self.sampling.new_tokens, top_k)
            for index in track(range(len(encoded))):
                seed, batches = int(np.random.SeedSequence([self.sampling.seed, index]).generate_state(1)[0] >> 1), []
                for batch in model.generate(encoded[index], self.sampling.new_tokens, temperature, seed):
                    if interrupted.is_set():
                        if requests:
                            return requests
                        raise KeyboardInterrupt
                    batches.append(batch)
                tokens, ids = map(np.concatenate, zip(*batches, strict=True))
                requests.append((len(encoded[index]), tokens, ids.astype(np.int16)))
        return requests

    def _encode(self, model: "Gguf", prompt: Prompt) -> list[int]:
        prompt = prompt.with_system(self.sampling.system)
        try:
            text = model.chat(prompt.messages) if self.sampling.chat else None
        except Exception as error:  # a template can fail in any way
            raise InputError(f"{prompt.place}: the chat template says: {error}. Check the roles.") from error
        return prompt.checked(
            model.encode(text or prompt.text, bool(text)), self.sampling.new_tokens, model.trained_context
        )


@contextmanager
def _interruption() -> Iterator[Event]:
    """Ctrl-C sets it. An exception would be lost if it were raised in llama.cpp's callback."""
    interrupted = Event()
    earlier = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, earlier)
