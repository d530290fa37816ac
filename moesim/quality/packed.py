"""One forward pass over pieces of many sequences, each with its own past. Only attention tells them apart."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moesim.errors import InputError
from moesim.models.bayes.transformer import TokenModel

_ATTENTION = "moesim-packed"
# Each kind of layer that is plain causal attention, and the field that says for how many tokens it stays so.
_PLAIN_UP_TO = {
    "full_attention": None,
    "sliding_attention": None,
    "chunked_attention": "attention_chunk_size",
    "indexed_attention": "index_topk",
}


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one sequence, whose earlier ones have been through the model."""

    sequence: Hashable
    start: int  # of the first, in the sequence
    rows: np.ndarray  # [tokens] in the trace
    length: int  # of the whole sequence

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class Packed:
    """`inputs` has an entry for each row of the trace. This base class runs a model without attention."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        self.model, self.inputs = model, inputs
        self.device = next(model.parameters()).device
        self._past: dict[Hashable, dict[int, tuple[Tensor, Tensor]]] = {}  # by layer, each [1, heads, length, size]

    def __call__(self, pieces: Sequence[Piece], wanted: np.ndarray) -> Tensor:
        """The logits `[len(wanted), outputs]` at those places among the pieces' tokens, end to end."""
        inputs = self.inputs[np.concatenate([piece.rows for piece in pieces])].to(self.device)
        logits = self._forward(pieces, inputs, torch.as_tensor(wanted, device=self.device))
        for piece in pieces:
            if piece.stop == piece.length:
                self._past.pop(piece.sequence, None)
        return logits

    def _forward(self, pieces: Sequence[Piece], inputs: Tensor, wanted: Tensor) -> Tensor:
        return self.model(inputs)[0][wanted]


class PackedTokenModel(Packed):
    model: TokenModel

    def _forward(self, pieces: Sequence[Piece], inputs: Tensor, wanted: Tensor) -> Tensor:
        model, sizes = self.model, [len(piece.rows) for piece in pieces]
        positions = [model._positions(piece.start, len(piece.rows), self.device) for piece in pieces]
        x = model.embedding(inputs)
        for layer, block in enumerate(model.blocks):
            attended = []
            for piece, part, (rotation, visible) in zip(pieces, x.split(sizes), positions, strict=True):
                kept, seen = self._past.setdefault(piece.sequence, {}), visible.shape[1] - len(part)
                past = tuple(each[:, :, each.shape[2] - seen :] for each in kept[layer]) if seen else None
                added, kept[layer] = block.attend(part[None], rotation, visible, past)  # type: ignore[operator]
                attended.append(added[0])
            x = x + torch.cat(attended)
            x = x + block.moe(block.moe_norm(x))[0]  # type: ignore[operator]
        return F.linear(model.norm(x[wanted]), model.embedding.weight)


class PackedPretrained(Packed):
    """A Hugging Face model. Its own attention function runs on each piece."""

    model: Any

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        super().__init__(model, inputs)
        # Llama 4 would scale queries by their place in the pass. Within its first chunk, the scale is one.
        for module in self.model.modules():
            if hasattr(module, "attn_temperature_tuning"):
                module.attn_temperature_tuning = False

    def _forward(self, pieces: Sequence[Piece], inputs: Tensor, wanted: Tensor) -> Tensor:
        config = self.model.config.get_text_config()
        self._check_plain(config, max(piece.length for piece in pieces))
        self._pieces, self._own, self._attended = pieces, config._attn_implementation, 0
        positions = torch.tensor(
            [[at for piece in pieces for at in range(piece.start, piece.stop)]], device=self.device
        )
        AttentionInterface.register(_ATTENTION, self._attend)
        config._attn_implementation = _ATTENTION
        try:
            output = self.model(inputs[None], position_ids=positions, use_cache=False, logits_to_keep=wanted)
        finally:
            config._attn_implementation = self._own
        if self._attended != config.num_hidden_layers:
            raise self._refusal("mixes tokens by other means than Hugging Face's attention functions")
        logits = output.logits[0]
        return logits if len(logits) == len(wanted) else logits[wanted]  # a model may ignore `logits_to_keep`

    def _check_plain(self, config: Any, length: int) -> None:
        """Anything but attention would carry over from one piece into the next, and lose each one's past."""
        for kind in getattr(config, "layer_types", None) or ():
            field = _PLAIN_UP_TO.get(kind, "")
            if field is not None and not hasattr(config, field):
                raise self._refusal(f"has '{kind}' layers, which mix tokens by other means than plain attention")
            if field and length > getattr(config, field):
                raise InputError(
                    f"{type(self.model).__name__} attends to only some tokens past {getattr(config, field):,}, and a "
                    f"request has {length:,}. Capture shorter ones, or add --data FILE."
                )

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{type(self.model).__name__} {cause}, so its quality cannot be measured. `moesim run` gives its latency."
        )

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        """Each is `[1, heads, tokens, size]`."""
        eager = sys.modules[type(module).__module__].eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self._own, eager)
        window, layer = options.get("sliding_window", getattr(module, "sliding_window", None)), self._attended
        options.pop("attention_mask", None)
        self._attended += 1
        sizes, outputs = [len(piece.rows) for piece in self._pieces], []
        wide = query.float() if query.is_cpu else query  # for one token, a CPU's bf16 attention is three times slower
        for piece, q, k, v in zip(self._pieces, *(each.split(sizes, 2) for each in (wide, key, value)), strict=True):
            kept, stop = self._past.setdefault(piece.sequence, {}), piece.stop
            if layer not in kept:
                kept[layer] = _empty_cache(k, piece.length), _empty_cache(v, piece.length)
            keys, values = kept[layer]
            keys[:, :, piece.start : stop], values[:, :, piece.start : stop] = k, v
            first = max(piece.start - window + 1, 0) if window else 0
            mask = _causal_mask(piece, first, window or stop, q) if q.shape[2] > 1 else None
            seen = (each[:, :, first:stop].to(q.dtype) for each in (keys, values))
            outputs.append(attend(module, q, *seen, mask, **options)[0])
        return torch.cat(outputs, 1).to(query.dtype), None


def _empty_cache(like: Tensor, length: int) -> Tensor:
    return like.new_empty(1, like.shape[1], length, like.shape[3])


def _causal_mask(piece: Piece, first: int, window: int, like: Tensor) -> Tensor:
    """`[1, 1, tokens, keys from the first]`, to add to the attention logits."""
    distance = torch.arange(piece.start, piece.stop)[:, None] - torch.arange(first, piece.stop)
    return torch.where((distance >= 0) & (distance < window), 0, -torch.inf)[None, None].to(like)
