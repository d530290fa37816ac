"""How many of an expert's tokens each of its copies should run, and then which tokens.

Below `route`, everything is of one layer in one step. `share` `[slots]` is tokens, and `busy` `[units]` is seconds.
"""

from typing import NamedTuple

import numpy as np

from moesim.compiled import allocating

_SWEEPS = 32
_WORTHWHILE = 0.999  # a move must cut a time to less than this share of it
_FREE, _IN_NODE, _ANYWHERE = range(3)


class Links(NamedTuple):
    distance: np.ndarray  # [gpus, units] link seconds for a byte
    gpu_node: np.ndarray  # [gpus]
    unit_node: np.ndarray  # [units]
    once_a_gpu: bool  # a token is sent once for all its experts there
    once_a_node: bool


class Layer(NamedTuple):
    held: np.ndarray  # [slots] the expert in each
    unit: np.ndarray  # [slots]
    kind: np.ndarray  # [slots] of curve
    replicas: np.ndarray  # [experts + 1, most copies]
    copies: np.ndarray  # [experts + 1]
    curves: np.ndarray  # [kinds, tokens + 1] seconds


@allocating
def route(
    ids: np.ndarray,
    homes: np.ndarray,
    links: Links,
    layers: Layer,
    slack: np.ndarray,
    slots: np.ndarray,
    busy: np.ndarray,
) -> None:
    """Fill `slots`, shaped like `ids` `[steps, layers, tokens, k]`, and add to `busy` `[steps, layers, units]`.

    `layers` has a leading axis on all but `unit` and `curves`. To save link time, a unit may end `slack`
    `[steps, layers]` after the slowest would have.
    """
    held, unit, kind, replicas, copies, curves = layers
    for step in range(ids.shape[0]):
        for index in range(ids.shape[1]):
            layer = Layer(held[index], unit, kind[index], replicas[index], copies[index], curves)
            wanted, seconds = ids[step, index], busy[step, index]
            counts, share = np.zeros(copies.shape[1], np.int64), np.zeros(len(unit), np.int64)
            for expert in wanted.flat:
                counts[expert] += 1
            _share_out(layer, counts, share, seconds)
            limit = seconds[seconds.argmax()] + slack[step, index]
            _send(layer, wanted, homes, links, share, seconds, limit, slots[step, index])


@allocating
def _extra(layer: Layer, share: np.ndarray, slot: int, tokens: int) -> float:
    """The seconds that more tokens, or fewer, add to a copy's."""
    return layer.curves[layer.kind[slot], share[slot] + tokens] - layer.curves[layer.kind[slot], share[slot]]


@allocating
def _give(layer: Layer, share: np.ndarray, busy: np.ndarray, slot: int, tokens: int) -> None:
    busy[layer.unit[slot]] += _extra(layer, share, slot, tokens)
    share[slot] += tokens


@allocating
def _share_out(layer: Layer, counts: np.ndarray, share: np.ndarray, busy: np.ndarray) -> None:
    """Give out `counts` `[experts + 1]`: whole experts first, since a second copy costs a second read of weights."""
    movable, found = np.zeros(len(counts), np.int64), 0  # those with the most tokens first
    for expert in range(len(counts)):
        if layer.copies[expert] == 1:
            _give(layer, share, busy, layer.replicas[expert, 0], counts[expert])
        elif layer.copies[expert] and counts[expert]:
            place, found = found, found + 1
            while place and counts[movable[place - 1]] < counts[expert]:
                movable[place], place = movable[place - 1], place - 1
            movable[place] = expert
    for expert in movable[:found]:
        best, soonest = 0, np.inf
        for slot in layer.replicas[expert, : layer.copies[expert]]:
            end = busy[layer.unit[slot]] + _extra(layer, share, slot, counts[expert])
            if end < soonest:
                best, soonest = slot, end
        _give(layer, share, busy, best, counts[expert])
    for _ in range(found):
        if not _relieve_slowest(layer, share, busy):
            break
    for _ in range(_SWEEPS):
        if not _split(layer, movable[:found], share, busy):
            break


@allocating
def _relieve_slowest(layer: Layer, share: np.ndarray, busy: np.ndarray) -> bool:
    """Look, breadth first, for a chain of units that each pass one expert on and all end before the slowest did."""
    slowest, places = busy.argmax(), len(share) // len(busy)
    limit = busy[slowest] * _WORTHWHILE
    ends = busy.copy()  # with the move that reaches each unit, which is from slot `source` to slot `target`
    seen, source, target = np.zeros(len(busy), np.int64), np.zeros(len(busy), np.int64), np.zeros(len(busy), np.int64)
    queue, seen[slowest] = [slowest], True
    for unit in queue:
        for slot in range(unit * places, (unit + 1) * places):
            expert, tokens = layer.held[slot], share[slot]
            if not tokens or ends[unit] + _extra(layer, share, slot, -tokens) >= limit:
                continue
            for other in layer.replicas[expert, : layer.copies[expert]]:
                reached = layer.unit[other]
                if seen[reached]:
                    continue
                seen[reached], source[reached], target[reached] = True, slot, other
                ends[reached] += _extra(layer, share, other, tokens)
                if ends[reached] >= limit:
                    queue.append(reached)
                    continue
                while reached != slowest:
                    moved = share[source[reached]]
                    _give(layer, share, busy, source[reached], -moved)
                    _give(layer, share, busy, target[reached], moved)
                    reached = layer.unit[source[reached]]
                return True
    return False


@allocating
def _split(layer: Layer, movable: np.ndarray, share: np.ndarray, busy: np.ndarray) -> bool:
    """Level pairs of units by moving part of an expert's tokens. That pays only where its time follows its tokens."""
    mean, changed = busy.sum() / len(busy), False
    for expert in movable:
        slots = layer.replicas[expert, : layer.copies[expert]]
        for source in slots:
            for target in slots:
                high, low = busy[layer.unit[source]], busy[layer.unit[target]]
                if not share[source] or high <= mean or low >= high * _WORTHWHILE:
                    continue
                few, many = np.int64(0), share[source]  # the two units' times cross between these
                while many - few > 1:
                    middle = (few + many) // 2
                    if high + _extra(layer, share, source, -middle) > low + _extra(layer, share, target, middle):
                        few = middle
                    else:
                        many = middle
                best, soonest = np.int64(0), high * _WORTHWHILE
                for moved in (few, many):
                    end = max(high + _extra(layer, share, source, -moved), low + _extra(layer, share, target, moved))
                    if end < soonest:
                        best, soonest, changed = moved, end, True
                _give(layer, share, busy, source, -best)
                _give(layer, share, busy, target, best)
    return changed


@allocating
def _send(
    layer: Layer,
    ids: np.ndarray,
    homes: np.ndarray,
    links: Links,
    share: np.ndarray,
    busy: np.ndarray,
    limit: float,
    slots: np.ndarray,
) -> None:
    """Find the slot for each of `ids` `[tokens, k]`: first where there is no choice, then where a copy is nearest.

    A copy takes more than its share only if its unit still ends by `limit`.
    """
    (distance, gpu_node, unit_node, once_a_gpu, once_a_node), (_, unit, _, replicas, copies, _) = links, layer
    left, nowhere = share.copy(), len(share)
    inbound = np.zeros(len(busy))  # link seconds for a byte, summed over the tokens sent to each unit
    visited = np.zeros((len(ids), len(busy)), np.bool_)
    entered = np.zeros((len(ids), gpu_node[-1] + 1), np.bool_)
    for reach in range(_FREE - 1, _ANYWHERE + 1):
        for token in range(len(ids)):
            home = homes[token]
            for choice in range(ids.shape[1]):
                expert = ids[token, choice]
                if slots[token, choice] != nowhere or (reach < _FREE and copies[expert] > 1):
                    continue
                best, lender, least = -1, -1, np.inf
                for copy in range(copies[expert]):
                    slot = replicas[expert, copy]
                    there, node = unit[slot], unit_node[unit[slot]]
                    if left[slot] and (lender < 0 or busy[there] > busy[unit[lender]]):
                        lender = slot
                    cost = 0.0 if visited[token, there] else distance[home, there]
                    if reach == _FREE and cost:
                        continue
                    if reach == _IN_NODE and node != gpu_node[home] and not entered[token, node]:
                        continue
                    price = cost * (inbound[there] + cost)  # a busy link is dearer than an idle one
                    better = price < least or (price == least and left[slot] > left[best])
                    if better and (left[slot] or busy[there] + _extra(layer, share, slot, np.int64(1)) <= limit):
                        best, least = slot, price
                if best < 0:
                    continue
                if left[best]:
                    lender = best
                else:
                    _give(layer, share, busy, lender, np.int64(-1))
                    _give(layer, share, busy, best, np.int64(1))
                left[lender] -= 1
                slots[token, choice], there = best, unit[best]
                inbound[there] += 0.0 if visited[token, there] else distance[home, there]
                visited[token, there], entered[token, unit_node[there]] = once_a_gpu, once_a_node
