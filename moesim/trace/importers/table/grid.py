"""Ids by token, layer and slot, filled in any order from a table whose size is not known beforehand."""

from collections import defaultdict
from typing import IO

import numpy as np
import pandas as pd

from moesim.errors import InputError
from moesim.trace.importers.roles import as_shares
from moesim.trace.trace import NO_EXPERT, check_shape, id_dtype

_UNSET = -2
_SPARSEST = 16  # places for each id given, beyond which the rows cannot be one trace


class Grid:
    """Weights become shares only once a token's slots are all known, so until `finish` they wait in `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._ids: dict[int, np.ndarray] = {}  # layer: [room for tokens, k]
        self._spool, self._spooled = spool, defaultdict[int, list[int]](list)  # layer: where its weights lie
        self._shares: np.ndarray | None = None  # [tokens, layers, k] of the gate weight, × 255
        self._tokens = self._given = self.top_k = 0

    @property
    def layers(self) -> list[int]:
        return sorted(self._ids)

    def put(
        self,
        tokens: np.ndarray,  # [rows], as are the next two
        layers: np.ndarray,
        first_slots: np.ndarray,
        ids: np.ndarray,  # [rows, slots], as are the weights
        weights: np.ndarray | None,
        lines: pd.Index,
    ) -> None:
        slots = first_slots[:, None] + np.arange(ids.shape[1])
        self._tokens, self.top_k = max(self._tokens, int(tokens.max()) + 1), max(self.top_k, int(slots.max()) + 1)
        self._given += ids.size
        groups = pd.Series(layers).groupby(layers).indices
        shape = (self._tokens, len(self._ids.keys() | groups.keys()), self.top_k)
        check_shape(*shape, 1)
        if np.prod(shape) > _SPARSEST * self._given + 2**27:
            raise InputError("most tokens lack most layers. Check the columns, and name them with --column.")
        for layer, rows in groups.items():
            places = tokens[rows, None], slots[rows]
            grid = self._room(int(layer), id_dtype(max(int(ids.max()), 0) + 1))
            twice = pd.Index(tokens[rows] * self.top_k + first_slots[rows]).duplicated()
            twice |= (grid[places] != _UNSET).any(axis=1)
            if twice.any():
                raise InputError(
                    f"line {lines[rows[twice.argmax()]]} gives a token's layer {layer} a second time. Remove repeated "
                    "rows, or name the column that tells them apart with --column request=NAME or --column slot=NAME."
                )
            grid[places] = ids[rows]
            if weights is not None:
                self._spooled[int(layer)].append(self._spool.tell())
                np.save(self._spool, np.stack([tokens[rows], first_slots[rows]]).astype(np.int32))
                np.save(self._spool, np.where(ids[rows] == NO_EXPERT, 0, weights[rows]).astype(np.float32))

    def finish(self) -> None:
        """Turn the weights into shares, a layer at a time."""
        if not self._spooled:
            return
        self._shares = np.zeros((self._tokens, len(self._ids), self.top_k), np.uint8)
        for place, layer in enumerate(self.layers):
            weights = np.zeros((self._tokens, self.top_k), np.float32)
            for offset in self._spooled[layer]:
                self._spool.seek(offset)
                (tokens, first_slots), block = np.load(self._spool), np.load(self._spool)
                weights[tokens[:, None], first_slots[:, None] + np.arange(block.shape[1])] = block
            self._shares[:, place] = as_shares(weights)

    def take(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Ids `[tokens, layers, k]`, and their shares if there are weights."""
        ids = np.stack([self._room(layer, self._ids[layer].dtype)[tokens] for layer in self.layers], axis=1)
        return np.maximum(ids, NO_EXPERT), None if self._shares is None else self._shares[tokens]

    def _room(self, layer: int, dtype: np.dtype) -> np.ndarray:
        """A layer's ids, grown if need be to hold every token and slot so far, and values of `dtype`."""
        old = self._ids.get(layer, np.zeros((0, 0), dtype))
        if len(old) < self._tokens or old.shape[1] < self.top_k or old.itemsize < dtype.itemsize:
            room = len(old) if len(old) >= self._tokens else max(self._tokens, len(old) * 9 // 8)
            self._ids[layer] = np.full((room, self.top_k), _UNSET, np.promote_types(old.dtype, dtype))
            self._ids[layer][: len(old), : old.shape[1]] = old
        return self._ids[layer]
