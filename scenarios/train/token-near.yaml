# The token model's last steps, beside two nodes of four GPUs. Train token-start first.
data: ../../data/text
init: ../../runs/token-start/checkpoint.safetensors
model: {kind: token}
machine: {scenario: ../quality-near.yaml, weight: 0.05}
train: {steps: 300, batch: 8, learning_rate: 0.003, anneal: 0, save_every: 300}
