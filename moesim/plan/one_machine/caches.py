"""What generation would gain if the GPU kept single experts, and not whole layers of them.

All experts lie in RAM, and the room that is left holds some of them. llama.cpp's cache (`src/llama-moe-cache.cpp`)
copies each miss, or leaves a share of them to the CPU meanwhile. It weighs use as well as age, as `cache: lfu` does;
both are given the hit rate of LRU.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from moesim.plan.one_machine.choice import Setup
from moesim.plan.one_machine.prediction import predict
from moesim.system.model import Model
from moesim.trace.families import default_statistics
from moesim.trace.process import PERSISTENCE, Statistics, probits


class Cached(NamedTuple):
    name: str
    options: str  # llama.cpp's flags, or a scenario's policy
    hit_rate: float
    tokens_per_s: float


def cached(setup: Setup) -> list[Cached]:
    """Empty unless some experts are in RAM and the GPU has room for a token's."""
    file, machine, flags, model = setup.file, setup.machine, setup.flags, setup.file.model
    emptied = replace(setup, flags=replace(flags, cpu_moe=file.layers))
    if machine.integrated or setup.whole_layers_in_ram or not (flags.cpu_moe and setup.fits):
        return []
    spare = (setup.settings.room(machine) - emptied.used[:-1]).clip(min=0)
    split = np.array(flags.split) / sum(flags.split)  # llama.cpp shares the cache out as it does the layers
    budget = min((spare[split > 0] / split[split > 0]).min(), file.experts.sum())
    if (share := budget / file.experts.sum()) < model.top_k / model.experts or not emptied.fits:
        return []
    fixed, gpu, cpu, copy, both = _seconds_a_token(emptied)
    statistics = statistics_of(model)
    hits, pinned = lru_hit_rate(statistics, share), _pinned_hit_rate(statistics, share)
    copying = f"--cpu-moe --load-mode none --moe-cache-mib {int(budget / 2**20)}"
    sharing = f"--moe-cache-cpu-share {copy / (cpu + copy):.1f}"
    seconds = [
        ("llama.cpp's expert cache", copying, hits, gpu + (1 - hits) * copy),
        ("the same, and misses shared with the CPU", sharing, hits, gpu + (1 - hits) * both),
        ("the busiest experts pinned", "cache: static, miss: cpu", pinned, max(pinned * gpu, (1 - pinned) * cpu)),
        ("a cache whose hits run during its misses", "cache: lfu, miss: hybrid", hits, max(gpu, (1 - hits) * both)),
    ]
    return [Cached(name, options, rate, float(1 / (fixed + experts))) for name, options, rate, experts in seconds]


def _seconds_a_token(emptied: Setup) -> tuple[float, ...]:
    """Of all but its experts; and of those if they ran on the GPU, on the CPU, were copied, or the last two at once."""
    file, machine, flags, run = emptied.file, emptied.machine, emptied.flags, emptied.settings.runs[1]
    resident, away = (predict(file, machine, each, run).times for each in (replace(flags, cpu_moe=0), flags))
    checks, size = file.model.layers * machine.backend.handoff, file.expert.sum() * file.model.top_k
    fixed, gpu = (away.gpu + away.attention) / run.tokens + checks, (resident.gpu - away.gpu) / run.tokens
    cpu, copy = max(away.cpu / run.tokens - checks, 1e-9), size / machine.link
    return fixed, gpu, cpu, copy, max(1 / (1 / cpu + 1 / copy), size / machine.ram_peak)


def statistics_of(model: Model) -> Statistics:
    shape = (model.layers, model.experts, model.top_k)
    known = default_statistics(*shape, model.family, model.router["shared"])
    return known.resized(*shape, np.random.default_rng(0))


def _pinned_hit_rate(statistics: Statistics, share: float) -> float:
    busiest = np.append(0, np.sort(statistics.rates, axis=None)[::-1].cumsum())
    return float(np.interp(share, np.linspace(0, 1, len(busiest)), busiest / busiest[-1]))


def lru_hit_rate(statistics: Statistics, share: float) -> float:
    """Che's approximation: a cache with that share of the experts holds those that the last T tokens used.

    The part of the routing's noise that lasts through those tokens counts as popularity.
    """
    biases = np.quantile(probits(statistics.rates), (np.arange(256) + 0.5) / 256)[:, None]
    noise, weights = np.polynomial.hermite_e.hermegauss(24)

    def held_and_hit(tokens: float) -> tuple[float, float]:
        lags = np.linspace(1, max(tokens, 1), 64)[:, None]
        lasting = min((np.power(PERSISTENCE, lags) @ statistics.lasting.mean(axis=0)).mean(), 0.99)
        chance = ndtr((biases + np.sqrt(lasting) * noise) / np.sqrt(1 - lasting))
        held = 1 - (1 - chance) ** tokens
        return (held @ weights).mean() / weights.sum(), (chance * held @ weights).sum() / (chance @ weights).sum()

    held, hits = np.array([held_and_hit(tokens) for tokens in np.geomspace(1, 1e5, 48)]).T
    return float(np.interp(share, [0, *np.maximum.accumulate(held), 1], [0, *hits, 1]))
