# Granite's routers, tuned beside a cache that holds half of its experts. `benchmarks/machine.py text` makes the data.
data: ../../data/mixed
model: {kind: adapter, base: ibm-granite/granite-3.1-1b-a400m-instruct}
machine: {scenario: ../quality-adapter.yaml}
train: {steps: 40, batch: 4, learning_rate: 0.0001, anneal: 0, save_every: 40}
