"""Loading the model whose quality is measured, and the data that it is scored on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moesim.errors import InputError
from moesim.models.bayes.adapted import load_adapted
from moesim.models.bayes.capture import IMAGES_IN_REQUEST, PROMPT_TOKENS, capture_checkpoint
from moesim.models.bayes.checkpoint import is_own_model, load_checkpoint
from moesim.models.bayes.image_data import read_images
from moesim.models.bayes.image_model import ImageModel
from moesim.models.capture import record
from moesim.models.device import describe_device, pick_device
from moesim.quality.lockstep import NO_TARGET
from moesim.quality.packed import Packed, PackedPretrained, PackedTokenModel
from moesim.trace import Provenance, Trace

PASSAGE_TOKENS = PROMPT_TOKENS + 128
_LONGEST_TOKEN = 32  # characters, on average, so that no more of a file is read than could be used


class LoadedModel:
    """`name` is a Hugging Face id or folder, or a checkpoint or an adapter that `moesim train` wrote."""

    def __init__(self, name: str, device: str, dtype: str, revision: str, trust_remote_code: bool) -> None:
        self.name, self.device, self.pretrained = name, device, None
        if is_own_model(name):
            self.model: Any = load_checkpoint(name, pick_device(device)).model
        else:
            self.pretrained = load_adapted(name, device, dtype, revision or None, trust_remote_code)
            self.model = self.pretrained.model
        self.classifies = isinstance(self.model, ImageModel)
        self._data: Path | None = None

    def capture(self, data: Path, requests: int) -> Trace:
        """The exact model's routing on at most that many passages of `data`, of which half become the profile."""
        self._data = data
        if self.pretrained:
            return self._capture_text(data, requests)
        if not data.is_dir():
            raise InputError(f"{data} is not a folder. Give a checkpoint the folder it was trained on, or one like it.")
        return capture_checkpoint(Path(self.name), data, new_tokens=129, requests=requests, device=self.device)

    def prepare(self, trace: Trace) -> tuple[Packed, np.ndarray]:
        """The model over the trace's tokens or images, and what each should predict."""
        if isinstance(self.model, ImageModel):
            if not self._data:
                raise InputError(
                    "A trace holds no images. Add --data FOLDER, the folder that the model was trained on."
                )
            images = read_images(self._data, self.model.config.pixels)[0]["test"]
            order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))  # as they were captured
            images = images.take(order[: trace.requests * IMAGES_IN_REQUEST])
            return Packed(self.model, images.pixels), images.labels.numpy()
        if trace.token_ids is None:
            raise InputError("The trace has no token ids to score. Make one with `moesim capture`, or add --data FILE.")
        embedding = self.model.get_input_embeddings() if self.pretrained else self.model.embedding
        if trace.token_ids.min() < 0 or trace.token_ids.max() >= len(embedding.weight):
            raise InputError(f"The trace has tokens outside the vocabulary of {self.name}. Check --model.")
        tokens = trace.token_ids.astype(np.int64)
        targets = np.roll(tokens, -1)
        targets[trace.bounds[1:] - 1] = NO_TARGET
        return (PackedPretrained if self.pretrained else PackedTokenModel)(self.model, torch.tensor(tokens)), targets

    @torch.no_grad()
    def _capture_text(self, path: Path, requests: int) -> Trace:
        assert self.pretrained
        model, tokenizer = self.pretrained.model, self.pretrained.tokenizer
        opening = [tokenizer.bos_token_id] if tokenizer.encode("a")[0] == tokenizer.bos_token_id else []
        length = PASSAGE_TOKENS - len(opening)
        text = _read_text(path, requests * length * _LONGEST_TOKEN)
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        starts = range(0, len(tokens) - length + 1, length)[:requests]
        if len(starts) < 2:
            raise InputError(f"{path} has {len(tokens)} tokens, and two passages need {2 * length}. Give more text.")
        with record(model) as recorder:
            for first in range(0, len(starts), 8):
                passages = [opening + tokens[start : start + length] for start in starts[first : first + 8]]
                model(torch.tensor(passages, device=model.device), use_cache=False, logits_to_keep=1)
        about = (self.name, self.pretrained.revision, path.name, describe_device(model.device))
        trace = recorder.trace(provenance=Provenance(*about, seed=0, config=self.pretrained.config))
        return replace(trace, prompt_tokens=np.full(trace.requests, PROMPT_TOKENS))


def _read_text(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")
    return text
