"""What each column of results means. A key lists the columns that share a meaning."""

_RUN = {
    "policy seed": "Which run this is, with a column for each swept key",
    "status": "`ok`, or why it cannot run",
    "bound": "The policy cannot be built: it sees the future, or balances perfectly",
    "lossy": "The run changes the model's output",
    "synthetic": "The routing was made up, not recorded",
    "hit_rate_spread": "How far real hit rates may be from those of default synthetic routing; empty for other routing",
    "would_not_start": "Why the engine would refuse this layout, if it would",
    "notes": "The run's warnings",
}
_SPEED = {
    "total_s tokens tokens_per_s": "Simulated time with prefill and idle time, decode tokens, and their ratio",
    "tpot_mean_ms tpot_p50_ms tpot_p99_ms": "The time since the same request's last token, over all decode tokens",
    "ttft_mean_ms ttft_p50_ms ttft_p99_ms": "From arrival to first token, queueing included, over requests",
    "request_mean_ms request_p50_ms request_p99_ms": "From arrival to last token, over requests",
    "requests peak_batch": "Requests counted; the most that ran together on one server",
    "goodput_per_s slo_share": "With `workload.slo`: the rate and the share of requests that met it",
    "bottleneck": "What has the most exposed time: `gpu`, `cpu`, `offload`, `policy`, `imbalance` or a kind of link",
}
_TIME = {
    "t_shared_s": "Shared layers: attention, shared experts, the output head and the engine's own step",
    "t_router_s": "Routing and forecasting",
    "t_offload_s": "Offload checks: `engine.offload`, in layers that can miss",
    "t_policy_s": "What policies are charged for their decisions",
    "t_dispatch_s": "Sorting tokens by expert, and summing what comes back",
    "t_expert_s": "Running experts, on the GPU or the CPU",
    "t_comm_s": "All-to-all: sending tokens to other GPUs and back",
    "t_transfer_s": "Waiting for an expert's weights to land",
    "t_sync_s": "Waiting for the slowest GPU",
    "t_idle_s": "With no request to serve",
}
_MEMORY = {
    "hits misses hit_rate": "Of each layer's distinct experts. A hit is wholly resident when the router fires",
    "fetched_bytes": "Weights moved to GPUs: loads, prefetches, migrations and reloads",
    "migrated_bytes disk_bytes": "Weights moved by rebalancing; weights read from disk",
    "cpu_experts": "Expert calls that the CPU ran",
    "prefetch_issued": "Prefetches started; the next three sum to it",
    "prefetch_useful prefetch_late prefetch_wasted": "Landed before it was needed; still in flight then; never used",
    "prefetch_set_bytes": "The mean size of the list of experts that the prefetcher names for a layer",
    "comm_bytes internode_bytes": "Activations sent between GPUs; the part sent between nodes",
    "load_imbalance": "The tokens of each layer's busiest GPU over those of the mean GPU",
    "peak_gpu_bytes": "The fullest GPU's shared weights, experts, KV cache and staging, each at its peak",
    "cached_tokens": "Prompt tokens that the prefix cache held",
    "preemptions": "Times that a request lost its KV cache to make room",
    "kv_moved_bytes": "KV cache sent from prefill to decode servers, or prefixes brought back from RAM",
    "weight_changed": "The share of gate weight whose expert was dropped, swapped or quantised; no measure of quality",
    "skipped": "Expert calls skipped after a failure",
}
_QUALITY = {
    "perplexity perplexity_change": "Of the next token; its rise over the exact model's, as a share. Not for images",
    "kl": "From the exact model's whole distribution, in nats a token",
    "accuracy accuracy_change": "How often the likeliest output is the next token, or the label; its rise, as a share",
    "*_low *_high": "The exact model's figure plus a 95% t interval of the difference from it, over requests",
    "mean_k scored_tokens lanes": "Experts that a token ran in a layer; the size of the sample; shards simulated",
}
_RANKING = {
    "rank": "One more than the number of policies that are faster and do not tie with it",
    "speedup_mean speedup_p99": "The baseline's time over this policy's",
    "*_low *_high": "The 95% interval of each latency, speed-up, hit rate and goodput",
    "tied_with": "The policies whose ratio to this one has an interval that spans 1",
}
COLUMNS = {
    "The run": _RUN,
    "Speed": _SPEED,
    "Exposed time: means over GPUs, which sum to `total_s`": _TIME,
    "Experts, traffic and memory": _MEMORY,
    "Added by `moesim quality`, over decode tokens that have a next token": _QUALITY,
    "Added in `ranking.csv`": _RANKING,
}
