"""Objects that Python and compiled code share, and calls between the two."""

import copy
import importlib
import sys

import numba
import numpy as np
import pytest

from moesim.compiled import Floats2, Hook, Ints, Struct, allocating, compiled, functions


class Part(Struct):
    weight: int

    @compiled
    def outweighs(self, other: "Part") -> int:
        if other.weight < 0:
            raise ValueError("no such weight")
        return self.weight - other.weight


class Whole(Struct):
    count: int
    share: float
    seen: bool
    unset: Ints
    table: Floats2
    main: Part
    parts: list[Part]
    asks: Hook
    label: str  # Python's alone

    @compiled
    def add_up(self) -> None:
        for part in self.parts:
            self.count += part.weight
        self.table[1, 2] = self.table.shape[0] + len(self.unset)
        self.share, self.seen, self.main.weight = self.share / 2, not self.seen, self.count

    @compiled
    def ask(self) -> int:
        answer = self.asks.call(self.main)
        self.count += 1
        return answer


def test_each_kind_of_field_is_the_same_on_both_sides():
    table, main = np.zeros((2, 3)), Part()
    whole = Whole(share=3, table=table, main=main, parts=[Part(weight=2), Part(weight=-(2**40))], label="x")
    whole.add_up()
    assert (whole.count, whole.share, whole.seen, main.weight, whole.label) == (2 - 2**40, 1.5, True, 2 - 2**40, "x")
    assert table.tolist() == [[0, 0, 0], [0, 0, 2]]


def test_an_array_of_another_type_or_order_is_converted_and_one_of_another_rank_refused():
    whole = Whole(table=np.arange(6).reshape(3, 2).T, main=Part())
    whole.add_up()
    assert whole.table.tolist() == [[0, 2, 4], [1, 3, 2]]
    with pytest.raises(TypeError, match="table must have 2 axes"):
        whole.table = np.zeros(3)
    with pytest.raises(TypeError, match="main must be a Part"):
        whole.main = whole


def test_a_twin_has_its_own_scalars_and_only_the_arrays_that_it_names():
    whole = Whole(table=np.zeros((2, 3)), main=Part(), parts=[Part(weight=5)])
    twin = whole.copy("table")
    twin.add_up()
    assert (whole.count, whole.table.any(), twin.count, twin.table.any(), whole.main.weight) == (0, False, 5, True, 5)
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(whole)


def test_one_compiled_caller_reaches_a_kernel_or_python():
    hooks = [Hook(Part(weight=7).outweighs, Part), Hook(lambda: -3), Hook(lambda: None)]
    assert [Whole(main=Part(weight=2), asks=hook).ask() for hook in hooks] == [5, -3, 0]
    assert len(Whole.ask.signatures) == 1
    assert hooks[1].given and not Hook().given


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()], ids=repr)
def test_what_a_python_hook_raises_stops_its_callers_and_arrives_whole(error):
    def fail():
        raise error

    inner = Whole(main=Part(), asks=Hook(fail))
    outer = Whole(main=Part(), asks=Hook(lambda: inner.ask()))
    with pytest.raises(type(error)) as raised:
        outer.ask()
    assert raised.value is error and raised.traceback[-1].name == "fail"
    assert inner.count == outer.count == 0
    inner.asks = Hook(lambda: 4)
    assert outer.ask() == 4


def test_what_a_kernel_raises_passes_through_its_hook():
    whole = Whole(main=Part(weight=-1), asks=Hook(Part().outweighs, Part))
    with pytest.raises(ValueError, match="no such weight"):
        whole.ask()
    assert whole.count == 0


def test_a_method_that_another_process_is_compiling_is_left_until_its_first_call():
    class Slow(Struct):
        weight: int

        @compiled
        def doubled(self) -> int:
            return 2 * self.weight

    with Slow.doubled.lock():
        whole = Whole(main=Part(), asks=Hook(Slow(weight=4).doubled))
    assert not Slow.doubled.signatures
    assert [whole.ask(), whole.ask()] == [8, 8]


def test_code_runs_where_no_folder_can_keep_it(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)

    class Homeless(Struct):
        @compiled
        def three(self) -> int:
            return 3

    assert Whole(main=Part(), asks=Hook(Homeless().three)).ask() == 3
    assert allocating(lambda: np.ones(2).sum())() == 2


def test_code_on_disk_is_used_again_until_the_file_of_a_callee_changes(tmp_path, monkeypatch):
    def imported(number):
        """As a new process would."""
        header = "from moesim.compiled import compiled\n"
        (tmp_path / "callee.py").write_text(f"{header}@compiled\ndef inner():\n    return {number}\n")
        (tmp_path / "caller.py").write_text(
            f"{header}from callee import inner\n@compiled\ndef outer():\n    return inner()\n"
        )
        functions._stamp.cache_clear()
        importlib.invalidate_caches()
        outer = importlib.import_module("caller").outer
        try:
            return functions.is_on_disk(outer), outer(), bool(outer.stats.cache_hits)
        finally:
            del sys.modules["caller"], sys.modules["callee"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python's own cache goes by whole seconds
    assert [imported(number) for number in (1, 1, 2)] == [(False, 1, False), (True, 1, True), (False, 2, False)]
