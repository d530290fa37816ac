"""AdamW: each parameter's rate and decay, the schedule, and the state that a checkpoint keeps."""

import torch
from torch import Tensor, nn

from moesim.models.bayes.config import Config, ImageConfig, Schedule

SPREAD_RATE = 3.0  # a log standard deviation has whole units to travel, where a weight has hundredths
PRETRAINED_RATE = 0.5  # so that the new head does not wreck the features before it has learned to use them


def make_optimizer(model: nn.Module, config: Config, state: dict[str, Tensor]) -> torch.optim.AdamW:
    """A group's `rate` multiplies the learning rate. `state` is from `optimizer_state`, or empty."""
    pretrained = isinstance(config.model, ImageConfig) and config.model.init != "scratch"
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, value in model.named_parameters():
        rate = SPREAD_RATE if "log_std" in name else PRETRAINED_RATE if pretrained and "backbone" in name else 1.0
        # A Bayesian router's prior is its weight decay. The other routers go without, to be compared fairly.
        decay = config.train.weight_decay if value.ndim > 1 and "router" not in name else 0.0
        groups.setdefault((rate, decay), []).append(value)
    settings = [{"params": values, "rate": rate, "weight_decay": decay} for (rate, decay), values in groups.items()]
    optimizer = torch.optim.AdamW(settings, betas=(0.9, 0.98), fused=True)
    parameters = [value for values in groups.values() for value in values]
    for name, saved in state.items():
        index, part = name.split("/")
        parameter = parameters[int(index)]
        optimizer.state[parameter][part] = saved.to(parameter.device, copy=True)
    return optimizer


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{index}/{part}": value for index, parts in state.items() for part, value in parts.items()}


def learning_rate(step: int, schedule: Schedule) -> float:
    """Up in a straight line, level until the cooldown, and down to zero in another line."""
    warmup = max(schedule.warmup * schedule.steps, 1)
    cooldown = schedule.cooldown * (schedule.steps - warmup) + 1
    return schedule.learning_rate * min((step + 1) / warmup, 1, (schedule.steps - step) / cooldown)
