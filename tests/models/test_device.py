from types import SimpleNamespace

import psutil
import pytest
import torch

from moesim.models.device import prefers_float32


@pytest.mark.parametrize(
    ("device", "capability", "parameters", "widened"),
    [
        ("cpu", "AVX2", 1.3e9, True),
        ("cpu", "AVX512", 1.3e9, False),
        ("cuda", "AVX2", 1.3e9, False),
        ("cpu", "AVX2", 7e9, False),
        ("cpu", "AVX2", 5e6, False),
    ],
)
def test_weights_are_widened_only_where_that_is_faster_and_fits(monkeypatch, device, capability, parameters, widened):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32e9))
    assert prefers_float32(torch.device(device), parameters) == widened
