title: Goodput of Qwen3-30B-A3B on 4 H100 under Poisson arrivals
model: qwen3-30b-a3b  # with no trace, routing is synthetic
hardware: {preset: dgx-h100, gpus: 4}
workload:
  requests: 900
  prompt_tokens: 256
  output_tokens: 128
  slo: {ttft: 200 ms, tpot: 20 ms}
policies:
  data-parallel attention: {}
  tensor-parallel attention: {set: {parallel.attention: 4}}
sweep:
  workload.arrivals: [15/s, 30/s, 45/s, 60/s]
