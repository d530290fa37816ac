"""The training loop. A run that is killed and resumed ends exactly where an unbroken one does."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from moesim.errors import InputError
from moesim.folder import Folder
from moesim.forecast import Posterior
from moesim.models.bayes.adapter import Adapter
from moesim.models.bayes.checkpoint import Checkpoint, Header, Model, build_model, load_checkpoint, save_checkpoint
from moesim.models.bayes.config import AdapterConfig, Config, ImageConfig, Schedule
from moesim.models.bayes.image_model import ImageModel
from moesim.models.bayes.image_task import ImageTask
from moesim.models.bayes.router import Routing, bayesian_routers, load_balancing_loss
from moesim.models.bayes.token_task import TokenTask
from moesim.models.capture import find_routers, intercept

if TYPE_CHECKING:
    from moesim.models.bayes.machine import Machine, Served

FINAL = "checkpoint.safetensors"
UNFINISHED = "unfinished.safetensors"
SPREAD_RATE = 3.0  # a log standard deviation has whole units to travel, where a weight has hundredths
PRETRAINED_RATE = 0.5  # so that the new head does not wreck the features before it has learned to use them
POSTERIOR_BATCHES, POSTERIOR_INPUTS = 32, 65_536  # whichever comes first

Progress = Callable[[str, int, float, dict[str, float] | None], None]  # router, step, loss, and at a save, validation


class Task(Protocol):
    examples: int  # terms in the likelihood: training images or tokens
    rows: int  # that an epoch deals into batches
    about: dict[str, Any]  # for the checkpoint's header

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets."""

    def calibrate(self, model: Model) -> None:
        """Fit what is fitted on the validation split, once training is over."""

    def evaluate(self, model: Model, split: str, thorough: bool) -> tuple[dict[str, float], list[Routing]]:
        """The loss and the like, and the routing."""

    def probe(self) -> Tensor:
        """One input, to count and time a forward pass with."""


def load_task(config: Config, folder: Path, device: torch.device) -> Task:
    if not folder.exists():
        raise InputError(f"{folder.resolve()}: there is no such folder. Give the training data with --data.")
    model = config.model
    if isinstance(model, AdapterConfig):
        from moesim.models.bayes.adapter_task import AdapterTask  # transformers is slow to load

        return AdapterTask(model, folder, device)
    if isinstance(model, ImageConfig):
        return ImageTask(model, folder, device)
    return TokenTask(model, folder, device, _initial(config).tokenizer if config.init else None)


@dataclass(frozen=True)
class Course:
    """What a run trains on and beside, and for how long at a stretch."""

    config: Config  # its paths lead to their files; a header keeps only their names
    task: Task
    device: torch.device
    progress: Progress
    machine: "Machine | None" = None
    until: float = math.inf  # by `time.monotonic`

    def served(self, model: Model) -> AbstractContextManager["Served | None"]:
        """In this block the model runs on the machine, if there is one."""
        if not self.machine or isinstance(model, ImageModel):
            return nullcontext()
        return self.machine.beside(model.bases[0] if isinstance(model, Adapter) else model, model.config.context)

    def evaluate(self, model: Model, split: str, thorough: bool) -> tuple[dict[str, float], list[Routing]]:
        with self.served(model) as served:
            metrics, routings = self.task.evaluate(model.eval(), split, thorough)
        if served:
            metrics["not_at_hand"] = float(np.concatenate(served.away).sum()) / metrics["tokens"]
        return metrics, routings


def fit(header: Header, course: Course, folder: Folder) -> tuple[Model, Header]:
    """Train to the last step or until the time is up, from the start or from `folder`'s unfinished checkpoint."""
    config, schedule, out = header.config, header.config.train, folder.path
    model, optimizer, header = _start(header, course, out / UNFINISHED)
    for step in range(header.step, schedule.steps):
        # Each step seeds the generators of the CPU and of every GPU, so a checkpoint need not hold their state.
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step]).generate_state(1)[0]))
        misfit, loss = _losses(model, course, step)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        _check_finite((loss + norm).item(), step + 1, header, out)
        for group in optimizer.param_groups:
            group["lr"] = group["rate"] * learning_rate(step, schedule)
        optimizer.step()
        validation, late = None, time.monotonic() > course.until
        if (step + 1) % schedule.save_every == 0 or step + 1 == schedule.steps or late:
            validation, _ = course.evaluate(model, "validation", thorough=False)
            _check_finite(validation["loss"], step + 1, header, out)
            header = header.model_copy(update={"step": step + 1})
            with folder.staging() as stage:
                save_checkpoint(stage / UNFINISHED, model, header, _flatten(optimizer))
        course.progress(config.model.router, step + 1, misfit.item(), validation)
        if late:
            break
    return model.eval(), header


def _losses(model: Model, course: Course, step: int) -> tuple[Tensor, Tensor]:
    """The cross-entropy of the step's batch, and all that is minimised. A target is a class, or a distribution."""
    config, task, schedule = course.config, course.task, course.config.train
    inputs, targets = task.batch(_rows(step, schedule.batch, task.rows, config.seed).to(course.device))
    with course.served(model) as served, torch.autocast(course.device.type, torch.bfloat16):
        logits, routings = model.train()(inputs)
    misfit = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(0, logits.ndim - 2))
    kl = model.kl() if isinstance(model, Adapter) else sum(router.kl() for router in bayesian_routers(model))
    loss = (
        misfit
        + beta(step, schedule) * (kl / task.examples)
        + schedule.balance * sum(map(load_balancing_loss, routings))
    )
    return misfit, loss + config.machine.weight * torch.stack(served.mass).mean() if served and config.machine else loss


@torch.no_grad()
def fit_posteriors(model: Model, task: Task, config: Config) -> list[Posterior]:
    """Each router's, from its inputs on the first batches of the training data."""
    if config.model.router == "dense" or isinstance(model, Adapter):
        return []
    routers, device = find_routers(model), next(model.parameters()).device
    seen: list[list[Tensor]] = [[] for _ in routers]
    torch.manual_seed(config.seed)
    with intercept(routers, lambda layer, inputs, _routing: seen[layer].append(inputs.float().cpu())):
        for step in range(min(POSTERIOR_BATCHES, max(task.rows // config.train.batch, 1))):
            model(task.batch(_rows(step, config.train.batch, task.rows, config.seed).to(device))[0])
            if sum(map(len, seen[0])) >= POSTERIOR_INPUTS:
                break
    return [Posterior.fit(torch.cat(inputs).numpy()) for inputs in seen]


def beta(step: int, schedule: Schedule) -> float:
    return schedule.beta * min(1.0, (step + 1) / max(schedule.anneal * schedule.steps, 1))


def learning_rate(step: int, schedule: Schedule) -> float:
    """Up in a straight line, and down to zero in another."""
    warmup = max(schedule.warmup * schedule.steps, 1)
    return schedule.learning_rate * min((step + 1) / warmup, (schedule.steps - step) / (schedule.steps - warmup + 1))


def _initial(config: Config) -> Checkpoint:
    start = load_checkpoint(config.init)
    theirs = start.header.config.model.model_dump()
    for key, value in config.model.model_dump().items():
        if theirs.get(key) != value:
            raise InputError(
                f"{config.init} has model.{key} {theirs.get(key)}, not {value}. Give the config its model."
            )
    return start


def _start(header: Header, course: Course, unfinished: Path) -> tuple[Model, torch.optim.AdamW, Header]:
    device = course.device
    state: dict[int, dict[str, Tensor]] = {}
    torch.manual_seed(header.config.seed)
    model = build_model(header)
    if isinstance(model, Adapter):
        model.bases.append(course.task.base)  # type: ignore[attr-defined]
    pretrained = isinstance(model, ImageModel) and model.config.init != "scratch"
    if unfinished.exists():
        earlier = load_checkpoint(unfinished)
        model.load_state_dict(earlier.model.state_dict())
        devices = list(dict.fromkeys(earlier.header.devices + header.devices))
        header = header.model_copy(update={"step": earlier.header.step, "devices": devices})
        for name, value in earlier.optimizer.items():
            parameter, part = name.split("/")
            state.setdefault(int(parameter), {})[part] = value
    elif course.config.init:
        model.load_state_dict(_initial(course.config).model.state_dict())
    elif pretrained and isinstance(model, ImageModel):
        model.backbone.load_pretrained(model.config.init)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, value in model.to(device).named_parameters():
        rate = SPREAD_RATE if "log_std" in name else PRETRAINED_RATE if pretrained and "backbone" in name else 1.0
        # A Bayesian router's prior is its weight decay. The other routers go without, to be compared fairly.
        decay = header.config.train.weight_decay if value.ndim > 1 and "router" not in name else 0.0
        groups.setdefault((rate, decay), []).append(value)
    settings = [{"params": values, "rate": rate, "weight_decay": decay} for (rate, decay), values in groups.items()]
    optimizer = torch.optim.AdamW(settings, betas=(0.9, 0.98), fused=True)
    for index, value in enumerate(value for values in groups.values() for value in values):
        # The fused kernel needs each moment laid out in memory as its parameter is.
        for part, saved in state.get(index, {}).items():
            optimizer.state[value][part] = torch.empty_like(value).copy_(saved) if saved.ndim else saved.to(device)
    return model, optimizer, header


def _flatten(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{index}/{part}": value for index, parts in state.items() for part, value in parts.items()}


def _rows(step: int, batch: int, rows: int, seed: int) -> Tensor:
    """The step's part of its epoch's shuffle."""
    epoch, place = divmod(step, max(rows // batch, 1))
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(rows)[place * batch :][:batch])


def _check_finite(value: float, step: int, header: Header, out: Path) -> None:
    if not math.isfinite(value):
        kept = f"{out / UNFINISHED} still holds step {header.step}" if header.step else "Nothing had been saved"
        raise InputError(
            f"The loss became NaN or infinite at step {step}. {kept}. "
            f"Lower train.learning_rate ({header.config.train.learning_rate:g}) and train again with another --out."
        )
