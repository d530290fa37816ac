"""The token model: a causal transformer with an MoE layer in every block."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moesim.models.bayes.config import TokenConfig
from moesim.models.bayes.layer import SparseMoE
from moesim.models.bayes.router import Routing


@dataclass
class KVCache:
    """The keys and values that later tokens can still attend to. `forward` extends it."""

    position: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each [batch, heads, tokens, size]


class Block(nn.Module):
    def __init__(self, config: TokenConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(config.hidden)
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden, bias=False)
        self.mix = nn.Linear(config.hidden, config.hidden, bias=False)
        self.moe_norm = nn.LayerNorm(config.hidden)
        self.moe = SparseMoE(config, config.hidden)

    def attend(
        self, x: Tensor, rotation: Tensor, visible: Tensor, past: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """What attention adds to `x` `[batch, tokens, hidden]`, and the keys and values, old and new."""
        q, k, v = self.qkv(self.attention_norm(x)).float().unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.unflatten(3, (-1, 2))) * rotation).flatten(3) for t in (q, k)
        )
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = F.scaled_dot_product_attention(q, k, v, visible)
        return self.mix(attended.transpose(1, 2).flatten(2)), (k, v)


class TokenModel(nn.Module):
    """Positions are rotary and a token attends to the last `context` tokens, so a text may be of any length."""

    def __init__(self, config: TokenConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.hidden)  # also the output matrix
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.hidden)
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> tuple[Tensor, list[Routing]]:
        """`[batch, tokens]` to logits `[batch, tokens, vocabulary]`, with the routing that ran in each layer.

        A routing's rows are the batch's tokens, flattened.
        """
        cache = cache or KVCache()
        rotation, visible = self._positions(cache.position, tokens.shape[1], tokens.device)
        cache.position += tokens.shape[1]
        kept = self.config.context - 1
        x, routings = self.embedding(tokens), []
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            attended, (keys, values) = block.attend(x, rotation, visible, cache.layers.get(layer))
            cache.layers[layer] = keys[:, :, -kept:], values[:, :, -kept:]
            x = x + attended
            mixed, routing = block.moe(block.moe_norm(x).flatten(0, 1))
            x = x + mixed.view_as(x)
            routings += [routing] if routing else []
        return F.linear(self.norm(x), self.embedding.weight), routings

    def _positions(self, first: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The new tokens' rotations `[count, size / 2]`, and which keys each may see `[count, keys]`."""
        context, pairs = self.config.context, self.config.hidden // self.config.heads // 2
        new = torch.arange(first, first + count, device=device)
        angles = new[:, None] * 10_000 ** -(torch.arange(pairs, device=device) / pairs)
        distance = new[:, None] - torch.arange(max(0, first - context + 1), first + count, device=device)
        return torch.polar(torch.ones_like(angles), angles), (distance >= 0) & (distance < context)
