# Train and capture the Bayesian models on one GPU, then calibrate and verify on it, with no network.
# The image model is left out if its data is absent.
#   make gpu PYTHON=python3 TEXT=FOLDER IMAGES=FOLDER OUT=FOLDER
# Where a command may take only 10 minutes, make these in turn: gpu-train until it writes its checkpoint, gpu-capture,
# gpu-image and gpu-verify. Each goes on from what is in RUNS and OUT.
# To try the same steps on a CPU:
#   make gpu DEVICE=cpu TOKEN_CONFIG=scenarios/train/token-quick.yaml IMAGE_CONFIG=scenarios/train/image-quick.yaml

TEXT ?= $(firstword $(wildcard data/text shared/data/text ../shared/data/text) data/text)
IMAGES ?= data/cifar-100
DEVICE ?= cuda
TOKEN_CONFIG ?= scenarios/train/token-gpu.yaml
IMAGE_CONFIG ?= scenarios/train/image-scratch.yaml
# Training saves and stops after this long. `make gpu` gives the token model PIECES such stretches.
MINUTES ?= 8
PIECES ?= 3
# Training works here, outside OUT, since its state and the weights are large.
RUNS ?= runs/$(DEVICE)
OUT ?= $(RUNS)/out

offline_moesim = HF_HUB_OFFLINE=1 $(PYTHON) -m moesim
token_run = $(RUNS)/$(basename $(notdir $(TOKEN_CONFIG)))
image_run = $(RUNS)/$(basename $(notdir $(IMAGE_CONFIG)))

token_checkpoint = $(token_run)/checkpoint.safetensors
train_a_piece = test -f $(token_checkpoint) || \
	$(offline_moesim) train $(TOKEN_CONFIG) --data "$(TEXT)" --device $(DEVICE) --out $(token_run) --minutes $(MINUTES)

.PHONY: gpu gpu-train gpu-capture gpu-image gpu-verify
gpu: gpu-capture gpu-image gpu-verify
	@ls -l $(OUT)

gpu-train:
	$(train_a_piece)

gpu-capture: $(OUT)/bayes-token.safetensors

has_images := $(shell test -d "$(IMAGES)" && echo yes)
gpu-image: $(if $(has_images),$(OUT)/bayes-image.safetensors)
	@test -n "$(has_images)" || echo "There is no $(IMAGES), so the image model was left out."

gpu-verify: $(OUT)/verified.csv

# Neither checkpoint depends on its config, since a fresh copy of that would have a finished run trained again.
$(token_checkpoint):
	for piece in $$(seq $(PIECES)); do $(train_a_piece) || exit; done
	@test -f $@ || { echo "Training is saved, but has not ended. Run make again to go on."; exit 1; }

$(image_run)/checkpoint.safetensors:
	$(offline_moesim) train $(IMAGE_CONFIG) --data "$(IMAGES)" --device $(DEVICE) --out $(@D)

# The trace is written last, so that an interrupted recipe is run again.
$(OUT)/bayes-token.safetensors: $(token_checkpoint) | $(OUT)
	cp $(<D)/metrics.json $(OUT)/bayes-token.json
	$(offline_moesim) capture $< --prompts "$(TEXT)" --requests 64 --device $(DEVICE) -o $@

$(OUT)/bayes-image.safetensors: $(image_run)/checkpoint.safetensors | $(OUT)
	cp $(<D)/metrics.json $(OUT)/bayes-image.json
	$(offline_moesim) capture $< --prompts "$(IMAGES)" --device $(DEVICE) -o $@

$(OUT):
	mkdir -p $@

# Each of these times the machine, so nothing else may run beside it.
.NOTPARALLEL:

# Granite's 3 MB experts would time Python and not the GPU, so there they have DeepSeek-V2-Lite's size, 17 MB.
ifneq ($(DEVICE),cpu)
calibrated_experts = --model deepseek-v2-lite
verify_options = --set model.hidden=2048 --set model.expert_params=8650752
else
# A CPU only tries the steps, and the whole scenario would take it many minutes.
verify_options = --set workload.output_tokens=3 --repeats 2
endif

$(OUT)/machine.yaml:
	$(offline_moesim) calibrate $(calibrated_experts) --device $(DEVICE) --out $@

$(OUT)/verified.csv: scenarios/verify.yaml $(OUT)/machine.yaml
	$(offline_moesim) verify $< $(verify_options) --presets $(OUT)/machine.yaml --device $(DEVICE) --out $@ --force
