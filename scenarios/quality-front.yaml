# moesim quality scenarios/quality-front.yaml
title: Latency against quality for each lossy policy, with half of Granite's experts resident
trace: ../traces/granite-chat.safetensors
hardware: {pcie: {bandwidth: 25 GB/s, latency: 0 us}}
costs: {shared: 30 us, expert: 4 us, forecast: 5 us}
budget: {experts: 50%}
workload: {requests: 32}
policies:
  layer-lru + next-gate: {cache: layer-lru, prefetch: next-gate}
  # All the others have the posterior cache and prefetcher, so only the lossy policy differs.
  exact: {cache: posterior, prefetch: posterior}
  posterior: {cache: posterior, prefetch: posterior, routing: posterior}
  posterior 0.75%: {cache: posterior, prefetch: posterior, routing: {name: posterior, budget: 0.0075}}
  posterior 2%: {cache: posterior, prefetch: posterior, routing: {name: posterior, budget: 0.02}}
  cache-prior 0.1: {cache: posterior, prefetch: posterior, routing: {name: cache-prior, strength: 0.1, keep: 4}}
  cache-prior 0.2: {cache: posterior, prefetch: posterior, routing: {name: cache-prior, strength: 0.2, keep: 4}}
  cache-prior 0.4: {cache: posterior, prefetch: posterior, routing: {name: cache-prior, strength: 0.4, keep: 4}}
  low-precision: {cache: posterior, prefetch: posterior, miss: low-precision}
