# Granite 3.1 1B's real routing, with only some of its experts on the GPU and the rest behind PCIe.
title: Offloading Granite's experts on one RTX 4090
trace: ../traces/granite-chat.safetensors
hardware: {gpu: rtx-4090, pcie: pcie4-x16}
workload: {concurrency: 1, requests: 12} # of the 48 that the trace can replay
policies:
  layer-lru: {cache: layer-lru}
  layer-lru + next-gate: {cache: layer-lru, prefetch: next-gate}
  static: {cache: static}
  lfu-forecast + top-b: # the best rival, as benchmarks/tuning.py tuned it on profile requests
    cache: {name: lfu-forecast, half_life: 32, prior: 16}
    prefetch: {name: top-b, distance: 2}
  posterior: {cache: posterior, prefetch: posterior}
  clairvoyant: {cache: belady, prefetch: {name: oracle, distance: 4}}
sweep:
  budget.experts: [25%, 37.5%, 50%, 75%]
