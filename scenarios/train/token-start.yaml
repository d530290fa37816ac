# The first 800 steps of the token model, which token-plain, token-resident and token-near each go on from.
data: ../../data/text
model: {kind: token}
train: {steps: 800, batch: 16, learning_rate: 0.004, cooldown: 0, anneal: 0.45, save_every: 200}
