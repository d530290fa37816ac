"""Local search for one layer's placement: swap two copies whenever that lowers an estimate of the layer's time.

The estimate is the slowest unit's expert time plus the busiest port's link time. Each maximum is softened to a
16-norm, so that a swap which helps the second slowest counts too.
"""

from typing import NamedTuple

import numpy as np

from moesim.compiled import allocating, reordered

_NORM = 16
_GAIN = 1e-9  # the least that counts. Rounding, which differs between CPUs, must not decide a tie


class Prices(NamedTuple):
    """Times are in any unit in which a layer takes about 1."""

    compute: np.ndarray  # [kinds, experts, batches] float32: the time of one copy
    kind: np.ndarray  # [units]
    crosses: np.ndarray  # [experts, tokens] int8: whether a token crosses a link to one copy
    port: np.ndarray  # [units] that such a token comes in by
    crossing: float  # the time of one
    most_crossings: int  # of one port by one token


def improve(experts: np.ndarray, units: np.ndarray, prices: Prices, zones: np.ndarray, trials: np.ndarray) -> None:
    """Try the swaps `trials` `[n, 2]` on `experts`. It and `units` are `[copies]`.

    Each row of `zones` `[divisions, units]` divides the units. Keeping an expert's copies in different zones comes
    before the estimate, and an earlier row before a later one.
    """
    busy = np.zeros((len(prices.kind), prices.compute.shape[2]), np.float32)
    visits = np.zeros((prices.port.max() + 1, prices.crosses.shape[1]), np.int16)
    company = np.zeros((len(zones), zones.max() + 1, len(prices.crosses)), int)  # each expert's copies in each zone
    for expert, unit in zip(experts.tolist(), units.tolist(), strict=True):
        busy[unit] += prices.compute[prices.kind[unit], expert]
        visits[prices.port[unit]] += prices.crosses[expert]
    np.add.at(company, (np.arange(len(zones))[:, None], zones[:, units], experts), 1)
    slow = (busy.astype(float) ** _NORM).mean(axis=1)
    full = (prices.crossing * visits.clip(max=prices.most_crossings).sum(axis=1)) ** _NORM
    _search(experts, units, prices, zones, trials, (busy, visits, company, slow, full))


@allocating
def _search(
    experts: np.ndarray, units: np.ndarray, prices: Prices, zones: np.ndarray, trials: np.ndarray, state: tuple
) -> None:
    (compute, kind, crosses, port, crossing, most), (busy, visits, company, slow, full) = prices, state
    estimate = slow.sum() ** (1 / _NORM) + full.sum() ** (1 / _NORM)
    for trial in range(len(trials)):
        first, second = trials[trial, 0], trials[trial, 1]
        a, b, here, there = experts[first], experts[second], units[first], units[second]
        crowding = 0  # the change in pairs of copies that share a zone
        for division in range(len(zones)):
            old, new, count = zones[division, here], zones[division, there], company[division]
            if old != new and not crowding:
                crowding = count[new, a] - count[old, a] + count[old, b] - count[new, b] + 2
        if here == there or a == b or crowding > 0:
            continue
        before = (slow[here], slow[there], full[port[here]], full[port[there]])
        for unit, gone, come in ((here, a, b), (there, b, a)):
            slow[unit] = _slowness(busy[unit], compute[kind[unit], gone], compute[kind[unit], come])
            if port[here] != port[there]:
                crossings = _crossings(visits[port[unit]], crosses[gone], crosses[come], most)
                full[port[unit]] = (crossing * crossings) ** _NORM
        changed = slow.sum() ** (1 / _NORM) + full.sum() ** (1 / _NORM)
        if not crowding and changed >= estimate * (1 - _GAIN):
            slow[here], slow[there], full[port[here]], full[port[there]] = before
            continue
        estimate, experts[first], experts[second] = changed, b, a
        for unit, gone, come in ((here, a, b), (there, b, a)):
            for batch in range(busy.shape[1]):
                busy[unit, batch] += compute[kind[unit], come, batch] - compute[kind[unit], gone, batch]
            for token in range(visits.shape[1]):
                visits[port[unit], token] += crosses[come, token] - crosses[gone, token]
            for division in range(len(zones)):
                company[division, zones[division, unit], gone] -= 1
                company[division, zones[division, unit], come] += 1


@reordered
def _slowness(busy: np.ndarray, gone: np.ndarray, come: np.ndarray) -> float:
    total = 0.0
    for batch in range(len(busy)):
        total += (np.float64(busy[batch]) - gone[batch] + come[batch]) ** _NORM
    return total / len(busy)


@allocating
def _crossings(visits: np.ndarray, gone: np.ndarray, come: np.ndarray, most: int) -> np.int32:
    total = np.int32(0)  # narrow types let the loop use wide vectors
    for token in range(len(visits)):
        total = np.int32(total + min(np.int16(visits[token] - gone[token] + come[token]), np.int16(most)))
    return total
