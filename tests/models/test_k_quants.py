import pytest
import torch

from moesim.models.k_quants import k_quantised


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", [2, 4, 5])
def test_a_group_has_no_more_values_than_its_bits_allow_and_beats_rounding_between_its_ends(bits):
    groups = weights(64, 512).view(-1, 32)
    rounded = k_quantised(groups.view(64, 512), bits).view(-1, 32)
    assert max(len(group.unique()) for group in rounded) <= 2**bits
    plain = groups.view(-1, 64)  # with a 16-bit step and offset, these take the same room
    step = (plain.amax(1) - plain.amin(1)) / (2**bits - 1)
    assert (rounded - groups).square().mean() < 0.8 * step.square().mean() / 12


@pytest.mark.parametrize(
    "matrix", [torch.zeros(2, 64), torch.ones(2, 64), -torch.ones(2, 64), weights(3, 7), 5 + weights(2, 40)]
)
def test_constant_positive_and_narrow_matrices_survive(matrix):
    assert torch.allclose(k_quantised(matrix, 8), matrix, atol=0.06)
