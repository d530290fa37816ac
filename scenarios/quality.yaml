# moesim quality scenarios/quality.yaml
title: What Granite's output pays for a lower p99, with half of its experts resident
trace: ../traces/granite-chat.safetensors
hardware: {pcie: {bandwidth: 25 GB/s, latency: 0 us}}
costs: {shared: 30 us, expert: 4 us, forecast: 5 us}
budget: {experts: 50%}
policies:
  layer-lru + next-gate: {cache: layer-lru, prefetch: next-gate}
  exact: {cache: posterior, prefetch: posterior}
  posterior: {cache: posterior, prefetch: posterior, routing: posterior}
  posterior 0.75%: {cache: posterior, prefetch: posterior, routing: {name: posterior, budget: 0.0075}}
  # No prefetcher: it would hold the link with whole experts, each as long as three copies.
  5-bit copies: {cache: posterior, miss: {name: low-precision, bits: 5, full: 0, skip: 1}}
