# The baseline of token-resident and token-near: the same steps and batches with no machine. Train token-start first.
data: ../../data/text
init: ../../runs/token-start/checkpoint.safetensors
model: {kind: token}
train: {steps: 300, batch: 8, learning_rate: 0.003, anneal: 0, save_every: 300}
