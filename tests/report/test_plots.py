from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from matplotlib.text import Text
from simulating import BY_HAND, tokens

from moesim.report.plots import FIGURES
from moesim.report.plots.charts import charts
from moesim.report.plots.drawing import draw_all
from moesim.report.plots.scales import Scale
from moesim.report.plots.sparsity import sparsity_bound
from moesim.report.ranking import Point, Ranking
from moesim.report.style import paper
from moesim.report.text import compact_counts
from moesim.system.model import Model

ROOMY = {"set": {"budget.experts": 4}}


def draw(name, results):
    with paper():
        return list(import_module(f"moesim.report.plots.{name}").draw(Ranking(results)))


def lines(axes):
    return [line.get_xydata().round(6).tolist() for line in axes.lines]


def texts(plot):
    return [text.get_text() for text in plot.figure.findobj(Text)]


def with_cells(results, *cells):
    records = [replace(record, row=record.row | each) for record, each in zip(results.records, cells, strict=True)]
    return replace(results, records=records)


def cluster(nodes, gpus):
    link = {"bandwidth": "1 GB/s", "latency": "0 us"}
    hardware = BY_HAND["hardware"] | {"nodes": nodes, "gpus": gpus, "nvlink": link, "network": link}
    return {"hardware": hardware, "budget": {}, "workload": {"concurrency": 2}}


@pytest.mark.parametrize(
    ("values", "places", "logarithmic"),
    [
        (["25%", "50%", "37.5%"], [0.25, 0.5, 0.375], False),
        (["512 MiB", "2 GB"], [2**29, 2e9], False),
        (["8 Gb/s", "2 GB/s"], [1e9, 2e9], False),
        (["1", "100", "10,000"], [1, 100, 10000], True),
        (["0", "8", "64"], [0, 8, 64], False),
        (["50%", "8 GiB"], [0, 1], False),
        (["True", "False"], [0, 1], False),
    ],
)
def test_swept_quantities_get_their_places_on_an_axis(values, places, logarithmic):
    scale = Scale("key", [Point({"key": value}, "tpot") for value in values])
    assert (list(scale.places.values()), scale.logarithmic) == (places, logarithmic)


def test_latency_is_drawn_against_the_numeric_key_with_a_row_for_each_other_value(compare):
    sweep = {"costs.shared": ["1 ms", "2 ms"], "budget.experts": ["100%", "25%", "50%"]}
    [plot] = draw("latency", compare({"lru": {}}, sweep=sweep)[0])
    assert lines(plot.figure.axes[0]) == [[[0.25, 13], [0.5, 13], [1, 3]]]
    assert lines(plot.figure.axes[2]) == [[[0.25, 14], [0.5, 14], [1, 4]]]
    assert "costs.shared = 2 ms" in texts(plot)


def test_a_line_lies_in_the_band_of_its_intervals(compare):
    requests = [tokens(*np.random.default_rng(seed).integers(4, size=20)) for seed in range(6)]
    results, _ = compare({"lru": {}}, requests, sweep={"budget.experts": [1, 2, 3]})
    [band] = draw("latency", results)[0].figure.axes[0].collections
    ends = {(x, end) for x, entry in enumerate(Ranking(results).entries, 1) for end in entry.milliseconds()[1:]}
    assert len(ends) == 6 and set(map(tuple, band.get_paths()[0].vertices.tolist())) == ends
    assert all(axes.collections for axes in draw("distribution", results)[0].figure.axes)


@pytest.mark.filterwarnings("error:constrained_layout")
def test_figures_fit_a_two_column_paper_whoever_draws_them(compare, tmp_path):
    results, _ = compare({"lru": {}, "roomy": ROOMY}, [tokens(2, 2, 1), tokens(0, 1, 1)], **cluster(1, 2))
    plots = [plot for name in FIGURES for plot in draw(name, results)]
    assert {plot.figure.get_figwidth() for plot in plots} == {3.25}
    assert all(7 <= text.get_size() <= 9 for plot in plots for text in plot.figure.findobj(Text) if text.get_text())
    drawn = draw_all(Ranking(results), tmp_path, jobs=2)
    assert [each.caption for each in drawn] == [plot.caption for plot in plots]
    for pdf in ((tmp_path.parent / each.png).with_suffix(".pdf").read_bytes() for each in drawn):
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf


def test_a_line_does_not_bridge_a_point_that_could_not_run(compare):
    results, _ = compare({"lru": {}}, sweep={"budget.experts": [1, 2, 4]})
    [plot] = draw("latency", with_cells(results, {}, {"status": "No."}, {}))
    assert lines(plot.figure.axes[0]) == [[[1, 13]], [[4, 3]]]


def test_every_figure_that_names_a_policy_marks_it_and_keeps_its_label(compare):
    results, _ = compare({"_x": {}, "$a$": ROOMY, "<b>": {"cache": "belady"}})
    results = with_cells(results, {}, {"lossy": True, "weight_changed": 0.1}, {})
    for name in ("latency", "speedup", "quality", "distribution", "time_split"):
        [plot] = draw(name, results)
        assert {"_x", "$a$ (lossy)", "<b> (bound)"} <= set(texts(plot)), name


def test_with_twenty_policies_the_baseline_and_the_best_keep_their_names(compare):
    policies = {f"p{index}": {"set": {"costs.shared": f"{20 - index} ms"}} for index in range(20)}
    [plot] = draw("latency", compare(policies, [tokens(0)], sweep={"budget.experts": [2, 4]})[0])
    names = [text.get_text() for text in plot.figure.legends[0].get_texts()]
    assert names == ["p0", *(f"p{index}" for index in range(13, 20)), "others"]
    assert len(plot.figure.axes[0].lines) == 20
    assert "too few independent requests" in plot.caption


def test_one_plain_run_draws_only_where_its_time_went(compare):
    results, _ = compare({"lru": {}})
    drawn = {name: plots for name in FIGURES if (plots := draw(name, results))}
    assert list(drawn) == ["time_split"]
    widths = [bar.get_path().get_extents().width for bar in drawn["time_split"][0].figure.axes[0].patches]
    assert widths == pytest.approx([0.036, 0.072, 0.36])


def test_sparsity_is_measured_against_dense_beside_its_bound(compare):
    policies = {"dense": {"routing": "dense"}, "sparse": {}}
    [plot] = draw("sparsity", compare(policies, budget={}, sweep={"model.expert_size": ["1 MB", "1 GB"]})[0])
    bound, measured = lines(plot.figure.axes[0])
    assert measured == [[1e6, 3], [1e9, 3]]  # 1 + 4 × 2 ms against 1 + 2 ms
    assert {height for _, height in bound} == {4}  # the model has only experts


def test_the_sparsity_bound_is_amdahls_law_on_the_weights_that_are_read():
    model = Model(layers=2, experts=4, top_k=1, expert_params=100, shared_params=1000, embedding_params=200)
    assert sparsity_bound(model, np.array(200)) == pytest.approx(1 / (0.5 + 0.5 / 4))


def test_quality_is_drawn_against_perplexity_with_its_interval(compare):
    results, _ = compare({"exact": {}, "cheat": ROOMY})
    measured = {"lossy": True, "perplexity": 9.0, "perplexity_low": 8.5, "perplexity_high": 9.5}
    [plot] = draw("quality", with_cells(results, {"perplexity": 8.0}, measured))
    assert lines(plot.figure.axes[0]) == [[[8, 13]], [[9, 3]]]
    assert plot.figure.axes[0].collections[-1].get_segments()[0][:, 0].tolist() == [8.5, 9.5]


def test_delta_is_drawn_against_memory_misses_and_latency(compare):
    results, _ = compare({"lru": {}}, sweep={"budget.experts": [2, 4]})
    key = "policies.lru.prefetch.delta"
    results = with_cells(results, {key: 0.2, "prefetch_set_bytes": 1e6}, {key: 0.1, "prefetch_set_bytes": 2e6})
    [plot] = draw("delta", replace(results, swept=[key]))
    assert [lines(axes)[0] for axes in plot.figure.axes] == [
        [[0.1, a], [0.2, b]] for a, b in [(2, 1), (0, 100), (3, 13)]
    ]


def test_replicas_are_drawn_against_the_memory_that_they_take(compare):
    sweep = {"policies.eplb.placement.redundant": [0, 2]}
    results, _ = compare({"eplb": {"placement": "eplb"}}, sweep=sweep, profile="25%", **cluster(1, 2))
    assert [memory for memory, _ in lines(draw("replication", results)[0].figure.axes[0])[0]] == [200, 300]


def test_goodput_is_drawn_where_there_is_an_slo(compare):
    results, _ = compare({"lru": {}, "roomy": ROOMY}, workload={"slo": {"tpot": "5 ms"}})
    goodput = draw("serving", results)[0].figure.axes[2]
    assert [bar.get_width() for bar in goodput.patches] == pytest.approx([4 / 0.108, 0])


def test_latency_over_time_shows_a_fault(compare):
    results, _ = compare({"lru": ROOMY}, faults=[{"at": "50 ms", "gpu": 0, "speed": 0.5}])
    [plot] = draw("faults", results)
    assert all(latency == (3 if end < 0.052 else 6) for end, latency in lines(plot.figure.axes[0])[0])
    assert "GPU 0 at 50%" in texts(plot)


def test_a_small_topology_gives_each_links_use(compare):
    results, _ = compare({"far": {}}, [tokens(2), tokens(0)], **cluster(1, 2))
    assert texts(draw("topology", results)[0]).count("40%") >= 2  # 2 MB each way in 5 ms, at 1 GB/s


def test_a_large_topology_has_a_point_for_each_gpus_link(compare):
    model = BY_HAND["model"] | {"experts": 256}
    results, _ = compare({"far": {}}, [tokens(255), tokens(254)], model=model, **cluster(32, 8))
    uses = {line.get_label(): line.get_ydata() for line in draw("topology", results)[0].figure.axes[0].lines}
    assert np.flatnonzero(sum(uses.values())).tolist() == [0, 1, 254, 255]


def test_a_chart_has_its_panels_figures_and_the_labels_that_it_shared(compare):
    sweep = {"costs.shared": ["1 ms", "2 ms"], "budget.experts": ["100%", "25%", "50%"]}
    first, _, _, last = charts(draw("latency", compare({"<lru>": {}}, sweep=sweep)[0])[0].figure)
    assert (last["title"], first["layout"]["xaxis"]["title"]["text"]) == ("costs.shared = 2 ms", "Expert budget")
    assert (last["data"][-1]["x"], last["data"][-1]["y"]) == ([0.25, 0.5, 1], [14, 14, 4])
    assert last["data"][-1]["hovertext"][0].startswith("&lt;lru&gt;<br>p99 TPOT (ms): 14.00<br>")


def test_a_timeline_shows_the_same_steps_of_the_baseline_and_the_best(compare):
    """A miss is 1 ms of shared work, a load of 10 ms and an expert of 2 ms."""
    baseline, best = charts(draw("timeline", compare({"lru": {}, "roomy": ROOMY}, timeline=True)[0])[0].figure)
    [loads] = [bars for bars in baseline["data"] if bars["hovertext"][0].startswith("demand")]
    assert (loads["base"], loads["x"]) == ([1, 14], [10, 10])
    assert best["title"] == "roomy" and {row for bars in best["data"] for row in bars["y"]} == {0}


def test_memory_is_not_drawn_if_it_has_one_part_that_never_differs(compare):
    assert not draw("memory", compare({"a": {}, "b": {}})[0])
    assert draw("memory", compare({"lru": {}, "roomy": ROOMY})[0])


def test_memory_has_one_scale_and_one_bar_for_policies_that_hold_the_same(compare):
    [plot] = draw("memory", compare({"a": {}, "b": {}}, sweep={"budget.experts": [2, 4]})[0])
    assert [entry.label for entry in plot.entries] == ["a", "a"] and "within 1%" in plot.caption
    assert len({axes.get_xlim() for axes in plot.figure.axes}) == 1


def test_a_panel_is_marked_synthetic_only_beside_recorded_routing(compare):
    results, _ = compare({"lru": {}}, sweep={"budget.experts": [2, 4]})
    for second, title in ((True, "budget.experts = 2"), (False, "budget.experts = 2 (synthetic)")):
        [plot] = draw("time_split", with_cells(results, {"synthetic": True}, {"synthetic": second}))
        assert plot.figure.axes[0].get_title("left") == title


def test_a_fleets_figures_name_its_servers_and_give_each_pool_its_memory(compare):
    servers = [{"role": "prefill", "gpus": 1, "budget": {"gpu": "500 MB"}}, {"role": "decode", "count": 2, "gpus": 2}]
    workload = {"concurrency": 4, "prompt_tokens": 2}
    results, _ = compare({"lru": {}}, **cluster(1, 5) | {"servers": servers, "workload": workload})
    assert {"prefill 0", "decode 0", "decode 1"} <= set(texts(draw("topology", results)[0]))
    [plot] = draw("memory", results)
    assert {"prefill: lru", "decode: lru"} <= set(texts(plot))
    assert [each[0, 0] for each in plot.figure.axes[0].collections[-1].get_segments()] == [500]


def test_round_counts_are_compact_in_a_title():
    assert compact_counts("a = 300,000,000, b = 10,000, c = 1,000,500") == "a = 300M, b = 10k, c = 1,000,500"
