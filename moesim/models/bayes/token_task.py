"""Teaching the token model to predict the next token, and judging it."""

import math
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from moesim.errors import InputError
from moesim.models.bayes.checkpoint import Model
from moesim.models.bayes.config import TokenConfig
from moesim.models.bayes.router import Routing, join_routings
from moesim.models.bayes.text_data import learn_tokenizer, read_texts

EVALUATION_BATCH = 16
EVALUATION_TOKENS = 100_000  # more add memory and time, and little precision


class TextTask:
    """Windows of `context` tokens, and each token's next."""

    def __init__(
        self, texts: dict[str, list[str]], tokenizer: Tokenizer, context: int, folder: Path, device: torch.device
    ) -> None:
        self.context = context
        self.splits = {
            split: torch.tensor([t for each in tokenizer.encode_batch_fast(parts) for t in each.ids], device=device)
            for split, parts in texts.items()
        }
        fewest = min(map(len, self.splits.values()))
        if fewest <= self.context:
            raise InputError(
                f"{folder}: too little text. A held-out twentieth has {fewest} tokens, and needs more than "
                f"model.context ({self.context}). Add text, or lower model.context."
            )
        self.examples = len(self.splits["train"])
        self.rows = self.examples // self.context
        digest = sha256("\0".join(texts["train"]).encode())
        self.about: dict[str, Any] = {"fingerprint": digest.hexdigest()}

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        # A random shift gives a token another context in each epoch.
        train = self.splits["train"]
        starts = rows * self.context + torch.randint_like(rows, self.context)
        windows = train[(starts[:, None] + torch.arange(self.context + 1, device=rows.device)) % len(train)]
        return windows[:, :-1], windows[:, 1:]

    def probe(self) -> Tensor:
        return self.splits["validation"][None, : self.context]

    def windows(self, split: str, tokens: int) -> Tensor:
        """`[windows, context + 1]`, evenly spaced, with about that many tokens at most."""
        windows = self.splits[split].unfold(0, self.context + 1, self.context)
        return windows[:: math.ceil(windows.numel() / tokens)]

    def _score(self, model: Model, windows: Tensor) -> tuple[dict[str, float], list[Routing]]:
        losses, routings = [], []
        for batch in windows.split(EVALUATION_BATCH):
            logits, routing = model(batch[:, :-1])
            losses.append(F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten(), reduction="none"))
            routings.append(routing)
        loss = torch.cat(losses).mean()
        metrics = {"loss": float(loss), "perplexity": float(loss.exp()), "tokens": len(windows) * self.context}
        return metrics, join_routings(routings)


class TokenTask(TextTask):
    def __init__(
        self, config: TokenConfig, folder: Path, device: torch.device, tokenizer: Tokenizer | None = None
    ) -> None:
        texts = read_texts(folder)
        tokenizer = tokenizer or learn_tokenizer(texts["train"], config.vocabulary)
        super().__init__(texts, tokenizer, config.context, folder, device)
        self.about["tokenizer"] = tokenizer.to_str()

    @torch.inference_mode()
    def evaluate(self, model: Model, split: str, thorough: bool) -> tuple[dict[str, float], list[Routing]]:
        return self._score(model, self.windows(split, EVALUATION_TOKENS if thorough else EVALUATION_TOKENS // 10))
