"""Rounding weights in the layout of llama.cpp's Q4_K and Q5_K, at any number of bits."""

from math import gcd

from torch import Tensor

_GROUP = 32  # weights that share a 6-bit step and a 6-bit offset
_BLOCK = 8  # groups that share a 16-bit unit for each of those two. In all, they add half a bit to a weight
_REFITS = 2
_TINY = 1e-30


def k_quantised(matrix: Tensor, bits: int) -> Tensor:
    """The values that a copy of `matrix` holds. A group's step and offset are fitted by least squares."""
    groups = matrix.unflatten(-1, (-1, gcd(matrix.shape[-1], _GROUP)))
    groups = groups.unflatten(-2, (-1, gcd(groups.shape[-2], _BLOCK)))

    def levels(step: Tensor, offset: Tensor) -> Tensor:
        return (groups + offset).div_(step.clamp(min=_TINY)).round_().clamp_(0, 2**bits - 1)

    offset = (-groups.amin(-1, keepdim=True)).clamp(min=0)
    step = (groups.amax(-1, keepdim=True) + offset) / (2**bits - 1)
    for _ in range(_REFITS):
        level = levels(step, offset)
        centred = level - level.mean(-1, keepdim=True)
        spread = centred.square().sum(-1, keepdim=True)
        slope = ((centred * groups).sum(-1, keepdim=True) / spread).where(spread > 0, step)
        fitted = slope * level.mean(-1, keepdim=True) - groups.mean(-1, keepdim=True)
        step, offset = slope.where(fitted >= 0, step), fitted.where(fitted >= 0, offset)  # an offset has no sign
    step, offset = _six_bits(step), _six_bits(offset)
    return (levels(step, offset) * step - offset).flatten(-3)


def _six_bits(values: Tensor) -> Tensor:
    """`[..., groups of a block, 1]`, each rounded to a 63rd of the block's largest."""
    unit = (values.amax(-2, keepdim=True) / 63).clamp(min=_TINY)
    return (values / unit).round() * unit
