"""A researcher's own traces, policies and processes, from Python."""

import gc
import pickle
import tempfile
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from simulating import BY_HAND, tokens

import moesim
from moesim import InputError
from moesim.policies import Cache, Lookahead, Prefetch
from moesim.policies.cache.belady import Belady
from moesim.policies.cache.lfu import Lfu
from moesim.trace import Trace, load_trace, save_trace

CYCLE = Trace.from_requests([tokens(*[0, 1, 2] * 3)], 4)  # 117 ms under lru, and 87 ms with 3 hits
FOUR = Trace.from_requests([tokens(*[0, 1, 2] * 3)] * 4, 4)


class Evicts(Cache):
    place: int = 0  # 0 is lru, and -1 is the best for a cycle

    def victim(self, resident, protected):
        return [key for key in resident if key not in protected][self.place]


def run(policies, trace=CYCLE, sections=None, **options):
    return moesim.run(BY_HAND | {"trace": trace, "policies": policies} | (sections or {}), **options)


def ms(table):
    return (1e3 * table["total_s"]).round(6).tolist()


def test_a_policy_is_a_class_or_an_instance_in_any_place_where_its_name_would_do():
    class Newest(Lfu):  # it inherits the name `lfu`, and is not taken for it
        victim, place = Evicts.victim, -1

    policies = {
        "class": {"cache": Evicts},
        "instance": {"cache": Evicts(place=-1)},
        "options": {"cache": {"name": Evicts, "place": -1}},
        "alone": Evicts(place=-1),
        "listed": [Newest()],
        "built in": Belady,
    }
    table = run(policies)
    assert ms(table) == [117, 87, 87, 87, 87, 87]
    assert table["bound"].tolist() == [False] * 5 + [True]
    assert ms(run({"a": {}}, overrides={"policies.a.cache": Evicts(place=-1), "trace": CYCLE})) == [87]


def test_objects_and_their_options_can_be_swept():
    assert ms(run({"a": Evicts()}, sections={"sweep": {"policies.*.cache.place": [0, -1]}})) == [117, 87]
    table = run({"a": {}}, sections={"sweep": {"policies.a.cache": [Evicts(), Evicts(place=-1)]}})
    assert dict(zip(table["policies.a.cache"], ms(table), strict=True)) == {"<Evicts>": 117, "<Evicts 2>": 87}


def test_each_gpu_and_run_starts_from_its_own_copy_of_an_instance():
    class Remembers(Evicts):
        table: np.ndarray | None = None

        def start(self):
            starts.append(self.table.tolist())
            self.table += 1

    starts, mine = [], Remembers(table=np.array([7]))
    run({"a": mine}, FOUR, {"seeds": 2}, overrides={"hardware.gpus": 2, "budget.experts": 1})
    assert starts == [[7]] * 4
    assert mine.table == 7


def test_objects_reach_workers_and_a_folder(tmp_path, monkeypatch):
    class Local(Cache):
        def __init__(self, pick):
            self.pick = pick

        def victim(self, resident, protected):
            return self.pick([key for key in resident if key not in protected])

    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    policies = {"old": Local(lambda keys: keys[0]), "new": Local(lambda keys: keys[-1]), "lfu": Lfu(half_life=3)}
    table = run(policies, jobs=2, out=tmp_path / "out", report=False)
    assert ms(table)[:2] == [117, 87]
    pd.testing.assert_frame_equal(moesim.load_results(tmp_path / "out"), table)
    gc.collect()
    assert not list(scratch.iterdir())
    saved = tmp_path / "out" / "scenario.resolved.yaml"
    assert "half_life: 3" in saved.read_text()
    with pytest.raises(InputError, match="<trace> was an object"):
        moesim.run(saved, {"policies": {"lru": {}}})
    with pytest.raises(InputError, match="<Local> was an object"):
        moesim.run(saved)


def test_an_object_that_cannot_be_used_is_refused_with_the_cause():
    class Derived(Evicts):
        def __init__(self, place):
            super().__init__(place=place)

    class Locked(Evicts):
        lock = threading.Lock()

    holding = Evicts()
    holding.lock = threading.Lock()
    for policies, options, cause in [
        ({"a": {"prefetch": Evicts}}, {}, "is a cache policy"),
        ({"a": [Evicts, Lfu]}, {}, "one policy of a kind"),
        ({"a": {"cache": {"name": Evicts, "plaec": 1}}}, {}, "Did you mean 'place'"),
        ({"a": Derived}, {}, "no arguments.*Give an instance"),
        ({"a": Derived(0)}, {"overrides": {"policies.a.cache.place": -1}}, "already run"),
        ({"a": holding}, {}, "cannot be copied.*lock"),
        ({"a": Locked, "b": {}}, {"jobs": 2}, "another process.*lock.*jobs=1"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(policies, **options)


def test_a_trace_is_a_profile_unless_it_is_the_one_replayed():
    static, profile = {"a": {"cache": {"name": "static", "spare": 1}}}, Trace.from_requests([tokens(1)], 4)
    assert run(static, sections={"profile": profile})["hits"].tolist() == [3]
    with pytest.raises(InputError, match="both trace and profile"):
        run(static, sections={"profile": replace(CYCLE)})


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    policies = {"lru": {}, "same": Evicts, "roomy": {"set": {"budget.experts": 4}}}
    folder = tmp_path_factory.mktemp("three")
    return run(policies, FOUR, {"sweep": {"costs.shared": ["1 ms", "3 ms"]}}, out=folder, report=False), folder


def test_a_comparison_has_speed_ups_intervals_and_ties(three):
    table, folder = three
    ranking = moesim.compare(table)
    pd.testing.assert_frame_equal(ranking, moesim.compare(folder))
    assert ranking["speedup_mean"].tolist() == pytest.approx([13 / 3, 1, 1, 3, 1, 1])
    assert ranking["speedup_mean_low"].tolist() == pytest.approx(ranking["speedup_mean"].tolist())
    assert ranking[["rank", "tied_with"]][:3].to_numpy().tolist() == [[1, ""], [2, "same"], [2, "lru"]]


def test_some_rows_are_compared_with_any_baseline(three):
    table, _ = three
    some = table[(table["costs.shared"] == "3 ms") & (table["policy"] != "same")].reset_index(drop=True)
    assert moesim.compare(some, baseline="roomy")["speedup_p99"].tolist() == pytest.approx([1, 1 / 3])
    for rows, baseline, cause in [
        (table, "romy", "Did you mean 'roomy'"),
        (table[1:], "lru", "same sweep point"),
        (pickle.loads(pickle.dumps(table)), None, "loses when it is saved"),
    ]:
        with pytest.raises(InputError, match=cause):
            moesim.compare(rows, baseline)


def test_a_table_still_saves_as_any_other(three, tmp_path):
    pytest.importorskip("pyarrow")
    three[0].to_parquet(tmp_path / "table.parquet")
    assert len(pd.read_parquet(tmp_path / "table.parquet")) == 6


def test_a_fleet_is_one_run_of_a_scenario():
    scenario = BY_HAND | {"trace": CYCLE, "policies": {"a": {}, "b": Evicts(place=-1)}, "seeds": 3}
    assert moesim.build(scenario).run().figures["total_s"] == pytest.approx(0.117)
    scenario["sweep"] = {"budget.experts": [2, 3]}
    fleet = moesim.build(scenario, {"budget.experts": 2}, policy="b", seed=5)
    assert (fleet.env.now, fleet.job.seed, fleet.run().figures["hits"]) == (0, 5, 3)
    with pytest.raises(InputError, match=r"`budget.experts` is swept"):
        moesim.build(scenario)
    with pytest.raises(InputError, match="no policy labelled 'c'"):
        moesim.build(scenario, policy="c")


def test_a_signal_of_any_numbers_reaches_a_policy_as_it_was_given(tmp_path):
    class Reads(Lookahead):
        def guess(self, fired):
            seen.append(fired.signal("mine")[0])
            return []

    trace, where, seen = Trace.from_requests([tokens(*[0, 1, 2] * 50)], 4), np.arange(150) % 100 > 9, []
    values = np.random.default_rng(0).normal(size=(130, 1, 4)).astype(np.float32) * [1e-20, 1, 1e20, np.inf]
    save_trace(trace.with_signal("mine", values, where), tmp_path / "t.safetensors")
    run({"a": Reads}, stored := load_trace(tmp_path / "t.safetensors"))
    assert np.array_equal(np.array(seen)[where], values[:, 0].astype(np.float32))
    assert np.array_equal(stored.signals["mine"].rows(range(150))[:, 0], seen)
    assert not np.array(seen)[~where].any()


def test_logits_can_be_ranked_and_are_never_taken_for_probabilities():
    chances = 0.1 + 0.6 * np.eye(4)[(CYCLE.ids[..., 0] + 1) % 3]
    given, logits = (CYCLE.with_signal("forecast.1", each) for each in (chances, np.log(chances)))
    top = {"a": {"prefetch": "top-b"}}
    assert ms(run(top, logits)) == ms(run(top, given)) < [117]
    with pytest.raises(InputError, match="outside 0 to 1"):
        run({"a": {"prefetch": "coverage"}}, logits)


@pytest.mark.parametrize(
    ("values", "cause"),
    [(np.zeros((9, 4)), r"shape \[9, 1, 4\]"), (np.full((9, 1, 4), np.nan), "NaN"), (np.full((9, 1, 4), 1e99), "fit")],
)
def test_a_signal_that_would_not_come_back_is_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        CYCLE.with_signal("mine", values)


@pytest.mark.parametrize("method", ["guess", "predict"])
@pytest.mark.parametrize("answer", [np.array([0.9, 0.1]), [True, False], None])
def test_a_prefetcher_that_answers_with_scores_or_a_mask_is_refused(method, answer):
    with pytest.raises(InputError, match="must return a list of whole numbers"):
        run({"mine": type("Mine", (Lookahead,), {method: lambda *_: answer})})


def test_a_guess_of_keys_in_place_of_expert_ids_is_refused():
    with pytest.raises(InputError, match="expert ids, not keys"):
        run({"mine": type("Mine", (Lookahead,), {"guess": lambda self, _: [self.world.experts]})})


def test_a_lookahead_with_no_guess_is_told_what_to_write():
    with pytest.raises(InputError, match=r"needs a method `guess\(self, fired\)`"):
        run({"mine": type("Mine", (Lookahead,), {"gues": lambda *_: []})})


@pytest.mark.parametrize(("parent", "method"), [(Prefetch, "guess"), (Cache, "worth")])
def test_a_method_that_the_chosen_parent_would_never_call_is_refused(parent, method):
    with pytest.raises(InputError, match=f"has a `{method}`, but is not a subclass"):
        run({"mine": type("Mine", (parent,), {method: lambda *_: []})})


class Unusual(Exception):
    def __init__(self, *, layer):
        super().__init__(f"in layer {layer}")


class Fails(Cache):
    def observe(self, fired):
        raise Unusual(layer=fired.layer)


@pytest.mark.parametrize(("jobs", "kind"), [(1, Unusual), (2, (RuntimeError, Unusual))])
def test_a_policys_exception_reaches_the_caller_whatever_its_constructor_takes(jobs, kind):
    """A worker's cannot be rebuilt, unless dask has been imported, which teaches pickle how."""
    with pytest.raises(kind, match="in layer 0"):
        run({"mine": Fails}, sections={"seeds": 2}, jobs=jobs)
