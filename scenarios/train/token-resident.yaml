# The token model's last steps, beside a cache that holds a quarter of its experts. Train token-start first.
data: ../../data/text
init: ../../runs/token-start/checkpoint.safetensors
model: {kind: token}
machine: {scenario: ../quality-resident.yaml, weight: 0.04}
# One GPU gains nothing from an even load, and a cache loses by it.
train: {steps: 300, batch: 8, learning_rate: 0.003, anneal: 0, balance: 0, save_every: 300}
