"""Several servers, pipelines, speculation, paging and the prefix cache, against answers worked by hand."""

import json

import numpy as np
import pytest
from simulating import BY_HAND, figures, job, random_ids, run, tokens

from moesim.engine import Fleet
from moesim.engine.metrics.counters import CAUSES
from moesim.errors import Infeasible, InputError
from moesim.policies import Balancer
from moesim.trace import Trace

TWO = {"hardware": {"gpus": 2, "nvlink": {"bandwidth": "1 GB/s"}}, "budget": {}}
ONE = {"budget": {}}
SPLIT = [{"role": "prefill", "gpus": 1}, {"role": "decode", "gpus": 1}]
KV = {"model.kv_size": "1 MB"}


def lengths(prompt, output, **more):
    return {"prompt_tokens": prompt, "output_tokens": output, **more}


def test_two_servers_exchange_nothing():
    row = figures([tokens(2), tokens(0)], servers=[{"count": 2, "gpus": 1}], workload={"concurrency": 2}, **TWO)
    assert (row["ms"], row["comm_bytes"]) == (3, 0)


def test_the_first_token_counts_once_the_decode_server_holds_the_kv_cache():
    row = figures([tokens(0)], changes=KV, servers=SPLIT, workload=lengths(10, 3), **TWO)
    assert (row["ttft_mean_ms"], row["ms"], row["kv_moved_bytes"]) == pytest.approx((13, 19, 10e6))
    assert row["tpot_mean_ms"] == pytest.approx(3)


def test_kv_caches_share_their_link():
    """One step prefills both, and two flows of 10 MB then take 20 ms."""
    workload = lengths(10, 1, requests=2, concurrency=2, start="together")
    outcome = run([tokens(0)], changes=KV, servers=SPLIT, workload=workload, **TWO)
    assert outcome.arrays["ttft_seconds"] == pytest.approx([0.023, 0.023])


def test_a_kv_cache_slows_the_dispatch_on_its_link():
    """Alone, the second decode step would be 1 + 1 + 2 + 1 ms. Beside the next KV cache, its combine takes 2 ms."""
    servers = [{"role": "prefill", "gpus": 1}, {"role": "decode", "gpus": 2, "max_batch": 8}]
    hardware = {"gpus": 3, "nvlink": {"bandwidth": "1 GB/s"}}
    workload = lengths(50, 12, requests=3, concurrency=3, start="together", max_batch_tokens=50)
    outcome = run([tokens(2)], changes=KV, servers=servers, hardware=hardware, budget={}, workload=workload)
    alone = run([tokens(2)], servers=servers, hardware=hardware, budget={}, workload=workload | {"requests": 1})
    assert alone.arrays["token_seconds"] == pytest.approx(0.005)
    assert outcome.arrays["token_seconds"][0] > 0.0051
    assert outcome.arrays["link_use"].max() <= 1


def test_a_prefill_server_keeps_a_kv_cache_until_it_has_been_moved():
    servers = [SPLIT[0] | {"budget": {"kv": "10 MB"}}, SPLIT[1]]
    workload = lengths(10, 1, requests=2, concurrency=2, start="together")
    outcome = run([tokens(0)], changes=KV, servers=servers, workload=workload, **TWO)
    assert outcome.arrays["ttft_seconds"] == pytest.approx([0.013, 0.026])


@pytest.mark.parametrize(("draft", "ms"), [("0 ms", 5), ("1 ms", 7)])
def test_speculation_verifies_its_drafts_in_one_step(draft, ms):
    row = figures(tokens(0, 1, 0), changes={"costs.draft": draft}, speculation={"drafts": 2, "accepted": 3}, **ONE)
    assert (row["ms"], row["tokens"], row["tpot_mean_ms"]) == pytest.approx((ms, 3, ms / 3))


def test_a_step_yields_the_accepted_mean_and_pays_for_every_draft():
    outcome = run(tokens(*[0] * 230), speculation={"drafts": 3, "accepted": 2.3}, **ONE)
    assert outcome.figures["total_s"] == pytest.approx(100 * 0.003, rel=0.011)
    assert outcome.arrays["expert_tokens"].sum() == 4 * round(outcome.figures["total_s"] / 0.003)


def test_a_rejected_draft_does_not_foretell_the_next_token():
    """Each token's expert is new, so if drafts were the true next tokens, half of all accesses would hit."""
    ids = np.arange(64).reshape(64, 1, 1)
    assert figures(ids, speculation={"drafts": 1, "accepted": 1}, budget={"experts": 4})["hits"] == 0


def test_a_token_crosses_a_pipeline():
    row = figures(np.zeros((1, 2, 1), int), parallel={"pipeline": 2}, **TWO)
    assert (row["ms"], row["comm_bytes"]) == (7, 1e6)


def test_a_pipeline_runs_two_halves_of_its_batch_at_once():
    """Each of two requests takes 7 ms a token, and the second is 4 ms behind the first."""
    row = figures([np.zeros((10, 2, 1), int)] * 2, parallel={"pipeline": 2}, workload={"concurrency": 2}, **TWO)
    assert 70 < row["ms"] <= 84
    assert row["tokens"] == 20


def test_a_pipeline_splits_the_weights_and_the_kv_cache():
    sections = {"model": "qwen3-30b-a3b", "costs": None, "budget": {}, "workload": lengths(100, 4)}
    trace = Trace.from_requests([random_ids(np.random.default_rng(0), 8, 48, 128, 8)], 128)
    whole = run(trace, hardware={"gpu": "h100-sxm"}, **sections)
    split = run(trace, hardware={"gpu": "h100-sxm", "gpus": 4}, parallel={"pipeline": 4}, **sections)
    assert split.arrays["memory_bytes"].sum(axis=0) == pytest.approx(whole.arrays["memory_bytes"][0])
    assert split.figures["tpot_mean_ms"] == pytest.approx(whole.figures["tpot_mean_ms"], rel=0.01)
    assert (split.arrays["expert_tokens"] == whole.arrays["expert_tokens"]).all()


def test_nvlink_can_join_several_nodes():
    hardware = {"nodes": 2, "gpus": 1, "nvlink": {"bandwidth": "1 GB/s"}, "nvlink_domain": 2}
    row = figures([tokens(2), tokens(0)], hardware=hardware, budget={}, workload={"concurrency": 2})
    assert (row["ms"], row["comm_bytes"], row["internode_bytes"]) == (5, 4e6, 0)


def test_a_paged_cache_admits_more_and_preempts_the_newest():
    """Both prompts fit in 14 MB. Two tokens each fill it, and the second request waits to compute its 7 again."""
    sections = {"budget": {"kv": "14 MB"}, "workload": lengths(5, 6, requests=2, concurrency=2, start="together")}
    whole, paged = (figures([tokens(0)], changes=KV, kv={"paged": each}, **sections) for each in (False, True))
    assert (whole["peak_batch"], whole["preemptions"], whole["ms"]) == (1, 0, 12 * 3)
    assert (paged["peak_batch"], paged["preemptions"], paged["ms"]) == (2, 1, (6 + 1 + 3) * 3)
    assert paged["tokens"] == whole["tokens"] == 10


def mooncake(folder, *rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (path := folder / "arrivals.jsonl").write_text("\n".join(json.dumps(dict(zip(keys, e, strict=True))) for e in rows))
    return {"arrivals": str(path)}


def test_a_repeated_prompt_prefills_one_token(tmp_path):
    workload = mooncake(tmp_path, (0, 1024, 1, [1, 2]), (1000, 1024, 1, [1, 2]), (2000, 1024, 1, [1, 3]))
    outcome = run([tokens(0)], workload=workload, **ONE)
    assert (outcome.figures["cached_tokens"], outcome.arrays["expert_tokens"].sum()) == (1023 + 512, 1024 + 1 + 512)
    assert figures([tokens(0)], workload=workload, kv={"prefix_cache": False}, **ONE)["cached_tokens"] == 0


@pytest.mark.parametrize(("ram", "cached", "ttft"), [("0 B", 0, 0.003), ("1 GB", 511, 0.003 + 0.0512)])
def test_an_evicted_prefix_comes_back_from_ram_over_pcie(tmp_path, ram, cached, ttft):
    workload = mooncake(tmp_path, (0, 512, 1, [1]), (1000, 512, 1, [2]), (2000, 512, 1, [1]))
    outcome = run([tokens(0)], changes=KV, workload=workload, budget={"kv": "600 MB"}, kv={"host": ram})
    assert (outcome.figures["cached_tokens"], outcome.arrays["ttft_seconds"][2]) == pytest.approx((cached, ttft))


def test_prompts_share_a_system_prompt_or_their_own_tokens():
    assert figures([tokens(0)], workload=lengths(100, 1, requests=3, shared_tokens=60), **ONE)["cached_tokens"] == 120
    words = np.array([*range(40), *range(35), 7, 7, 7, 7, 7])
    trace = Trace.from_requests([tokens(*[0] * 40)] * 2, prompt_tokens=np.array([39, 39]), token_ids=words)
    assert figures(trace, kv={"prefix_cache": True}, **ONE)["cached_tokens"] == 32


@pytest.mark.parametrize(("balancer", "cached"), [("round-robin", 0), ("least-loaded", 0), ("prefix", 2 * 511)])
def test_the_prefix_balancer_sends_a_prompt_to_where_it_is_cached(tmp_path, balancer, cached):
    workload = mooncake(tmp_path, *((1000 * index, 512, 1, [index // 2]) for index in range(4)))
    row = figures([tokens(0)], {"balancer": balancer}, servers=[{"count": 2}], workload=workload, **TWO)
    assert row["cached_tokens"] == cached


def test_a_balancer_sees_a_prompts_routing_only_once_it_has_run():
    seen = []

    class Nosy(Balancer):
        name = "nosy"

        def choose(self, request, servers):
            seen.append((servers[0].role, request.routing()))
            return 1

    servers = [{"role": "prefill", "count": 2}, {"role": "decode", "count": 2}]
    hardware = {"gpus": 4, "nvlink": {"bandwidth": "1 GB/s"}}
    run([tokens(3)], {"balancer": "nosy"}, servers=servers, hardware=hardware, budget={}, workload=lengths(2, 2))
    assert seen[0] == ("prefill", None)
    assert (seen[1][0], seen[1][1].ravel().tolist()) == ("decode", [3, 3])


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ([{"role": "prefill"}], "both `prefill` and `decode`"),
        ([{"count": 3, "gpus": 1}], "need 3 GPUs"),
        ([{"gpus": 1, "parallel": {"attention": 2}}], "does not divide"),
        ([{"policy": {"balancer": "prefix"}}], "the same for all servers"),
    ],
)
def test_servers_that_cannot_be_built_are_refused(servers, message):
    with pytest.raises(InputError, match=message):
        run([tokens(0)], servers=servers, **TWO)


def random_fleet(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def pool(role):
        parallel = pick({}, {"attention": 2}, {"pipeline": 2}, {"overlap": True}, {"experts": 2})
        return {"role": role, "count": pick(1, 2), "gpus": 2, "parallel": parallel, "max_batch": pick(2, 8)}

    load = pick({"concurrency": 9}, {"arrivals": "4/s"}, {"arrivals": "3/s", "concurrency": 3}, {"concurrency": 5})
    sections = {
        "servers": pick([pool("both")], [pool("prefill"), pool("decode")]),
        "hardware": {"nodes": 2, "gpus": 4, "pcie": "pcie4-x16", "network": {"bandwidth": "2 GB/s"}},
        "workload": lengths({"min": 1, "max": 30}, {"min": 1, "max": 20}, requests=20, max_batch_tokens=16, **load),
        "budget": {"kv": pick("55 MB", "1 GB")} | pick({}, {"experts": 5}),
        "speculation": pick(None, {"drafts": 2, "accepted": 1.7}),
        "kv": {"paged": pick(False, True), "host": "100 MB"},
        "faults": pick([], [], [{"at": "50 ms", "gpu": 1, "speed": 0.5}]),
    }
    if sections["servers"][0]["count"] == 2:
        sections["faults"] += pick([], [{"at": "80 ms", "gpu": 0}, {"at": "150 ms", "gpu": 1}])
    changes = KV | {"workload.shared_tokens": pick(0, 8), "model.expert_size": "10 MB"}
    policy = {"prefetch": pick("none", "markov"), "balancer": pick("round-robin", "least-loaded", "prefix")}
    return job([random_ids(rng, 200, 4, 8, 2)], policy, changes, seed=seed, **sections)


@pytest.mark.parametrize("seed", range(30))
def test_any_fleet_ends_each_request_once_wherever_it_is_stopped(seed):
    fleet, stopped = Fleet(random_fleet(seed)), Fleet(random_fleet(seed))

    def tick():
        while True:
            yield stopped.env.timeout(0.0137)

    stopped.env.process(tick())
    outcome, requests = fleet.run(), fleet.requests
    row = outcome.figures
    assert stopped.run().figures == pytest.approx(row, nan_ok=True)
    made = np.bincount(outcome.arrays["token_requests"], minlength=20)
    assert made.tolist() == np.bincount(requests.number, requests.decode).tolist()
    assert sum(row[f"t_{cause}_s"] for cause in CAUSES) == pytest.approx(row["total_s"])
    assert outcome.arrays["link_use"].max() <= 1 + 1e-9
    for server in fleet.servers:
        kv = server.scheduler.kv
        assert not kv.used.any() and not server.scheduler.running.any()
        assert (kv.peak <= kv.room + 1).all() or len(server.stages) > 1


def test_a_gpu_fails_in_one_server_of_several():
    sections = {"hardware": {"gpus": 4, "pcie": "pcie4-x16"}, "budget": {}, "servers": [{"count": 2}]}
    workload = {"concurrency": 4, "requests": 8}
    row = figures([tokens(0, 1, 2, 3)], workload=workload, faults=[{"at": "4 ms", "gpu": 3}], **sections)
    assert (row["tokens"], row["fetched_bytes"]) == (32, 200e6)


def test_faults_at_one_moment_do_not_wait_for_each_other():
    """GPU 0 reloads two experts for 20 ms. The other server is slow from its second step all the same."""
    sections = {"hardware": {"gpus": 3, "pcie": BY_HAND["hardware"]["pcie"]}, "budget": {}}
    faults = [{"at": "1 ms", "gpu": 1}, {"at": "1 ms", "gpu": 2, "speed": 0.5}]
    servers, workload = [{"gpus": 2}, {"gpus": 1}], {"concurrency": 2}
    outcome = run([tokens(0, 0, 0)] * 2, servers=servers, faults=faults, workload=workload, **sections)
    seconds = outcome.arrays["token_seconds"][outcome.arrays["token_requests"] == 1]
    assert seconds == pytest.approx([0.003, 0.006, 0.006])


def test_a_fault_on_a_gpu_that_no_server_has_is_refused():
    with pytest.raises(Infeasible, match="use only GPUs 0 to 0"):
        run([tokens(0)], faults=[{"at": "1 ms", "gpu": 1}], servers=[{"gpus": 1}], **TWO)


def test_the_requests_of_a_failed_server_go_to_the_others():
    """The first has made one token. It computes that again beside the second's second, and makes two more."""
    faults, workload = [{"at": "1 ms", "gpu": 0}], {"concurrency": 2}
    row = figures([tokens(0, 0, 0)] * 2, faults=faults, servers=[{"count": 2}], workload=workload, **TWO)
    assert (row["tokens"], row["ms"]) == (6, 12)
    with pytest.raises(Infeasible, match="no working GPU for decode"):
        run([tokens(0)], faults=[{"at": "1 ms", "gpu": 1}], servers=SPLIT, workload=lengths(10, 3), **TWO)


@pytest.mark.parametrize(
    ("gpu", "at", "ttft", "ms", "moved"),
    [
        (0, "5 ms", 16, 22, 10),  # the source, as the cache crosses: the decode server computes it
        (2, "5 ms", 26, 32, 20),  # the target: it is prefilled and sent again
        (2, "14 ms", 13, 33, 21),  # after one more token, which is then prefilled too
    ],
)
def test_a_server_of_a_split_fleet_fails(gpu, at, ttft, ms, moved):
    servers = [each | {"count": 2} for each in SPLIT]
    sections = {"hardware": TWO["hardware"] | {"gpus": 4}, "budget": {}, "faults": [{"at": at, "gpu": gpu}]}
    row = figures([tokens(0)], changes=KV, servers=servers, workload=lengths(10, 3), **sections)
    assert (row["ttft_mean_ms"], row["ms"], row["kv_moved_bytes"]) == pytest.approx((ttft, ms, moved * 1e6))
    assert row["tokens"] == 2


def test_a_preempted_request_does_not_find_a_prompt_that_it_never_computed(tmp_path):
    """The first grows until the second, whose prompt goes on a token at a time, is preempted."""
    workload = mooncake(tmp_path, (0, 2, 30, [1]), (1, 40, 1, [2])) | {"max_batch_tokens": 2}
    sections = {"budget": {"kv": "50 MB"}, "kv": {"paged": True, "host": "1 GB"}}
    outcome = run([tokens(0)], changes=KV, workload=workload, **sections)
    assert (outcome.figures["preemptions"], outcome.figures["cached_tokens"]) == (1, 0)
    assert outcome.arrays["expert_tokens"].sum() > 2 + 29 + 40


def test_a_prompt_shorter_than_the_shared_tokens_has_the_start_of_them():
    workload = lengths({"min": 100, "max": 900}, 1, requests=20, shared_tokens=1000)
    fleet = Fleet(job([tokens(0)], workload=workload, **ONE))
    prompts = fleet.requests.prompt
    known = np.minimum(prompts[1:], np.maximum.accumulate(prompts)[:-1])
    assert fleet.run().figures["cached_tokens"] == pytest.approx(known.sum(), rel=0.03)


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_short_loop_that_waits_for_prefill_is_settled(rounds):
    """Prompts end 30 ms apart, so by Little's law each of 40 requests takes 1.2 s. Its five tokens take 3 ms each."""
    workload = lengths(10, 6, concurrency=40, requests=40 * rounds, max_batch_tokens=1, start="settled")
    row = figures([tokens(0)], servers=SPLIT, workload=workload, **TWO)
    assert row["ttft_mean_ms"] == pytest.approx(1200 - 15, rel=0.03)
    assert row["tokens"] == 200 * rounds


@pytest.mark.parametrize("output", [3, 400])
def test_a_step_of_three_uniform_tokens_reads_the_experts_of_three(output):
    ids, workload = (
        random_ids(np.random.default_rng(0), 3000, 1, 8, 2, skew=0),
        lengths(0, output, requests=2400 // output),
    )
    outcome = run([ids], speculation={"drafts": 2, "accepted": 1.5}, workload=workload, **ONE)
    steps = outcome.arrays["expert_tokens"].sum() / 6
    assert outcome.figures["hits"] / steps == pytest.approx(8 * (1 - 0.75**3), rel=0.02)


def test_policies_expect_the_drafts_in_a_step():
    fleet = Fleet(job([tokens(0, 1)] * 2, speculation={"drafts": 2, "accepted": 2}, workload={"concurrency": 2}))
    assert fleet.servers[0].stage.gpus[0].world.batch == 6


def test_a_request_is_not_admitted_only_to_be_preempted():
    """The second has one token to go, but a step may add eight to each, and 26 MB do not hold that."""
    workload = lengths(8, 2, requests=2, concurrency=2, start="together", max_batch_tokens=4)
    sections = {"budget": {"kv": "26 MB"}, "kv": {"paged": True}, "speculation": {"drafts": 7, "accepted": 1}}
    assert figures([tokens(0)], changes=KV, workload=workload, **sections)["preemptions"] == 0


def test_times_add_up_when_the_warm_up_ends_in_the_middle_of_another_servers_step():
    """The first server's steps take 3 ms, and those of the second, which has half its speed, 6."""
    slow = [{"at": "0 ms", "gpu": 1, "speed": 0.5}]
    workload = {"concurrency": 2, "warmup": 1}
    row = figures([tokens(*[0] * 8), tokens(*[0] * 4)], servers=[{"count": 2}], workload=workload, faults=slow, **TWO)
    assert sum(row[f"t_{cause}_s"] for cause in CAUSES) == pytest.approx(row["total_s"]) == pytest.approx(0.021)


def test_every_way_to_run_a_loop_that_waits_for_prefill_settles_it_alike():
    workload = lengths(10, 6, concurrency=40, requests=40, max_batch_tokens=1, start="settled")
    loop = job([tokens(0)], servers=SPLIT, workload=workload, **TWO)
    direct, stepped, settled = Fleet(loop), Fleet(loop), Fleet(loop).settle()
    env, _ = settled.env, list(stepped.routers())
    for outcome in (direct.run(), stepped.outcome(), settled.run()):
        assert outcome.figures["ttft_mean_ms"] == pytest.approx(1200 - 15, rel=0.03)
    assert settled.env is env


@pytest.mark.parametrize("stages", [1, 2])
def test_a_request_pays_its_overhead_once_a_step_however_many_drafts_a_pipeline_verifies(stages):
    def seconds(request):
        sections = {"hardware": {"gpu": "h200-sxm", "gpus": 2}, "costs": None, "budget": {}}
        sections |= {"engine": {"request": request}, "speculation": {"drafts": 2, "accepted": 3}}
        return figures([np.zeros((3, 2, 1), int)], parallel={"pipeline": stages}, **sections)["total_s"]

    assert seconds("5 ms") - seconds("0 ms") == pytest.approx(0.005)


def test_each_stage_of_a_pipeline_takes_its_own_layers_of_a_placement_file(tmp_path):
    def placement(table):
        (path := tmp_path / "map.json").write_text(json.dumps({"physical_to_logical_map": table}))
        policy, routing = {"placement": str(path)}, [np.zeros((1, 2, 1), int)]
        return run(routing, policy, parallel={"pipeline": 2}, **TWO).arrays["placement"][:, 0].tolist()

    table = [[0, 1, 2, 3], [3, 2, 1, 0]]
    assert placement(table) == table
    with pytest.raises(InputError, match="It needs 2 layers"):
        placement(table[:1])


def offloading_pipeline(stages, budget, **hardware):
    """Two layers of 400 MB on two GPUs."""
    hardware |= BY_HAND["hardware"] | TWO["hardware"]
    return Fleet(job([np.zeros((1, 2, 1), int)], hardware=hardware, budget=budget, parallel={"pipeline": stages}))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_budget_is_a_share_of_the_whole_models_experts_in_a_pipeline_too(stages):
    fleet = offloading_pipeline(stages, {"experts": "25%", "host": "100%"})
    assert [gpu.world.slots for stage in fleet.stages for gpu in stage.gpus] == [2, 2]


@pytest.mark.parametrize("hardware", [{}, {"disk": {"bandwidth": "1 GB/s"}}])
def test_the_stages_on_a_node_share_its_ram(hardware):
    with pytest.raises(Infeasible, match="500 MB of RAM for the experts of several servers or stages"):
        offloading_pipeline(2, {"experts": 1, "host": "500 MB"}, **hardware)
