"""Rows that hold a token, a (token, layer) or a (token, layer, slot), in any order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from moesim.errors import InputError
from moesim.tables import key, refuse
from moesim.trace.arrays import PART_IDS, Part
from moesim.trace.importers.dump import Mend, Refusal
from moesim.trace.importers.roles import as_text, is_decode, layer_number, role_of
from moesim.trace.importers.table.columns import Columns, lists
from moesim.trace.importers.table.grid import Grid
from moesim.trace.trace import MAX_LAYERS, MAX_TOP_K


class _Numbering(dict[Any, int]):
    """Numbers keys from 0 as they first appear."""

    def of(self, keys: Any) -> np.ndarray:
        codes, distinct = pd.factorize(keys)
        return np.array([self.setdefault(each, len(self)) for each in distinct.tolist()], np.int64)[codes]


class Rows:
    """Works out each row's token, layer and slot, and puts its ids in a grid."""

    def __init__(self, columns: Columns, grid: Grid) -> None:
        self.columns, self.grid = columns, grid
        self.requests, self.streams, self.phases, self.tokens = (_Numbering() for _ in range(4))
        # A stream is the rows of one request, layer and slot. A row's order is its phase, then its token.
        self.starts = np.zeros(0, np.int64)  # [streams] how often each has had the first row's order
        self.orders = np.zeros(0, np.int64)  # [streams] of each one's latest row
        self.first: int | None = None  # the first row's order
        self.step_back: int | None = None  # the first line where a stream goes back to any other
        self.last_cell, self.last_slot = np.full(4, -1), 0
        self.runs: list[tuple[np.ndarray, int]] = []  # each request's places in the grid, and its prompt's length
        self.notes: list[str] = []

    def add(self, rows: pd.DataFrame) -> None:
        if self.first is None:
            self._drop_column_of_text(rows)
        names, ids, read = self.columns.names, self.columns.ids(rows), partial(self.columns.numbers, rows)
        request = read("request", lambda cell: self.requests.setdefault(as_text(cell), len(self.requests)))
        layer, token = read("layer", layer_number), read("token", _whole_number)
        decode = read("phase", partial(is_decode, names.get("phase", "")), absent=1)
        slot = np.zeros(len(rows), np.int64)
        one_id = not self.columns.numbered and None in ids and ids[None].shape[1] == 1
        if one_id and "[" not in str(rows[names["experts"]].iloc[0]):
            slot = self._slots(rows, np.column_stack([request, decode, token, layer]))
        again = self._restarts((request * MAX_LAYERS + layer) * MAX_TOP_K + slot, decode << 32 | token, rows.index)
        if "token" not in names:  # the rows' order numbers the tokens
            token, again = again, np.zeros_like(again)
        # Keys are packed into one integer each, which pandas numbers quickly.
        phase = self.phases.of((request << 32 | again) << 1 | decode)
        place = self.tokens.of(phase << 32 | token)
        try:
            weights = self._weights(rows, ids)
        except InputError as error:
            raise Refusal(str(error), {"columns": {**self.columns.given, "weights": ""}}) from error
        for own_layer, block in ids.items():
            layers = layer if own_layer is None else np.full_like(layer, own_layer)
            try:
                self.grid.put(place, layers, slot, block, weights.get(own_layer), rows.index)
            except InputError as error:
                raise Refusal(str(error), *self._other_columns()) from error

    def _other_columns(self) -> list[Mend]:
        """An unread column may tell requests apart, or count the passes within which the tokens are numbered."""
        unread = [name for name in self.columns.table.names if name and name not in self.columns.wanted][:6]
        choices = [{"request": name} for name in unread if role_of(name) in ("", "request")]
        choices += [{"token": ""}] * any(role_of(name) == "token" for name in unread)
        return [{"columns": {**self.columns.given, **choice}} for choice in choices]

    def finish(self) -> None:
        """Put each request's tokens in order."""
        numbered = "token" in self.columns.names
        if numbered and self.starts.max() > 1:
            if self.step_back is not None:
                raise InputError(
                    f"line {self.step_back}: the token numbers start again, but not where they first did, so requests "
                    "cannot be told apart. Add a `request` column, or name it with --column request=NAME."
                )
            self.notes.append("Each time that the token numbers start again, a new request was begun.")
        keys = np.fromiter(self.tokens, np.int64)
        self.tokens.clear()  # to make room for the weights
        phase, number = np.fromiter(self.phases, np.int64)[keys >> 32], keys & (2**32 - 1)
        order, prompt = np.lexsort((number, phase)), phase & 1 == 0
        runs = []
        for request in np.split(order, np.flatnonzero(np.diff(phase[order] >> 1)) + 1):
            by_number = request[np.argsort(number[request], kind="stable")]
            # Where numbers run on through the phases, a prompt that follows decode tokens is a further turn.
            runs_on = not numbered or (prompt[by_number[0]] and np.diff(number[by_number]).all())
            turns = np.flatnonzero(prompt[by_number][1:] > prompt[by_number][:-1]) + 1
            runs += np.split(by_number, turns) if runs_on else [request]
        self.runs = [(run, int(prompt[run].sum())) for run in runs]
        gaps = sum(((np.diff(number[run]) > 1) & ~np.diff(prompt[run])).sum() for run in runs)
        if gaps and numbered:
            self.notes.append(f"The token numbers skip in {gaps:,} places. Tokens on either side count as neighbours.")
        self.grid.finish()

    def parts(self) -> Iterator[Part]:
        step = max(1, PART_IDS // (len(self.grid.layers) * self.grid.top_k))
        for run, prompt_tokens in self.runs:
            for first in range(0, len(run), step):
                ids, weights = self.grid.take(run[first : first + step])
                yield Part(ids, first == 0, min(max(prompt_tokens - first, 0), len(ids)), weights=weights)

    def _drop_column_of_text(self, rows: pd.DataFrame) -> None:
        """A column called `token` may hold the token itself, which says nothing of the order."""
        name = self.columns.names.get("token", "")
        if key(name) in ("token", "tok", "tokenid"):
            numbers = [_whole_number(cell) for cell in rows[name].astype(str).unique()]
            known = np.array([number for number in numbers if number is not None])
            if 2 * len(known) <= len(numbers) or ((np.diff(known) < 0).any() and np.ptp(known) > 8 * len(known)):
                del self.columns.names["token"]

    def _slots(self, rows: pd.DataFrame, cells: np.ndarray) -> np.ndarray:
        """For rows of one id: the slot column, or else each row's place in its run of one token and layer."""
        names = self.columns.names
        if "slot" in names:
            slots = self.columns.numbers(rows, "slot", _whole_number)
        elif names.keys().isdisjoint({"token", "layer"}):
            slots = np.zeros(len(rows), np.int64)
        else:
            opens = (cells != np.vstack([self.last_cell, cells[:-1]])).any(axis=1)
            numbers = np.arange(len(rows))
            slots = numbers - np.maximum.accumulate(np.where(opens, numbers, -1 - self.last_slot))
            self.last_cell, self.last_slot = cells[-1], slots[-1]
        refuse(
            (slots < 0) | (slots >= MAX_TOP_K), rows[names["experts"]], f"is not in a slot from 0 to {MAX_TOP_K - 1}"
        )
        return slots

    def _restarts(self, streams: np.ndarray, orders: np.ndarray, lines: pd.Index) -> np.ndarray:
        """For each row, how often its stream has started again. That parts requests that no column names."""
        self.first = int(orders[0]) if self.first is None else self.first
        streams = self.streams.of(streams)
        new = (0, len(self.streams) - len(self.starts))
        self.starts, self.orders = np.pad(self.starts, new), np.pad(self.orders, new, constant_values=-1)
        starts = np.ones(len(streams), bool)
        if "token" in self.columns.names:
            by_stream = pd.Series(orders).groupby(streams)
            before = by_stream.shift(fill_value=-1).to_numpy()
            before = np.where(before < 0, self.orders[streams], before)
            self.orders[by_stream.last().index] = by_stream.last()
            starts = (orders == self.first) & (before != self.first)  # twice running, it is a repeated row
            if self.step_back is None and (back := (orders < before) & ~starts).any():
                self.step_back = int(lines[back.argmax()])
        counts = self.starts[streams] + pd.Series(starts).groupby(streams).cumsum().to_numpy()
        np.add.at(self.starts, streams[starts], 1)
        return np.maximum(counts - 1, 0)

    def _weights(self, rows: pd.DataFrame, ids: dict[int | None, np.ndarray]) -> dict[int | None, np.ndarray]:
        if "weights" not in self.columns.names:
            return {}
        cells = rows[self.columns.names["weights"]]
        one_each = all(block.shape[1] == 1 for block in ids.values()) and None in ids
        as_typed = one_each and cells.dtype.kind not in "iuf"  # a lone weight's comma is its decimal mark
        weights = lists(cells.astype(str).str.replace(",", ".").fillna("") if as_typed else cells, float)
        cause = "lacks a weight for some id. To ignore the weights, add --column weights="
        for layer, block in ids.items():
            fits = layer in weights and weights[layer].shape == block.shape
            refuse(((weights[layer] < 0) & (block >= 0)).any(axis=1) if fits else np.ones(1, bool), cells, cause)
        return weights


def _whole_number(cell: Any) -> int | None:
    text = as_text(cell)
    return int(text) if text.isdecimal() and len(text) < 10 else None
