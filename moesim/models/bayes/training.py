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
from moesim.models.bayes.optimizer import learning_rate, make_optimizer, optimizer_state
from moesim.models.bayes.router import Routing, bayesian_routers, load_balancing_loss
from moesim.models.bayes.token_task import TokenTask
from moesim.models.capture import find_routers, intercept

if TYPE_CHECKING:
    from moesim.models.bayes.machine import Machine, Served

FINAL = "checkpoint.safetensors"
UNFINISHED = "unfinished.safetensors"
POSTERIOR_BATCHES, POSTERIOR_INPUTS = 32, 65_536  # whichever comes first

Progress = Callable[[str, int, float, dict[str, float] | None], None]  # router, step, loss, and at a save, validation


class Task(Protocol):
    examples: int  # terms in the likelihood: training images or tokens
    rows: int  # that an epoch deals into batches
    about: dict[str, Any]  # for the checkpoint's header

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets."""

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
    earlier = _initial(course.config).header.step if config.init else 0  # so that its batches are not repeated
    for step in range(header.step, schedule.steps):
        misfit, loss = _losses(model, course, _batch(course, earlier + step), step)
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
                save_checkpoint(stage / UNFINISHED, model, header, optimizer_state(optimizer))
        course.progress(config.model.router, step + 1, misfit.item(), validation)
        if late:
            break
    return model.eval(), header


def _batch(course: Course, step: int) -> tuple[Tensor, Tensor]:
    """The step's part of its epoch's shuffle.

    It also seeds the generators of the CPU and of every GPU for the step, so a checkpoint need not hold their state.
    """
    seed, size, rows = course.config.seed, course.config.train.batch, course.task.rows
    torch.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
    epoch, place = divmod(step, max(rows // size, 1))
    order = np.random.default_rng([seed, epoch]).permutation(rows)
    return course.task.batch(torch.from_numpy(order[place * size :][:size]).to(course.device))


def _losses(model: Model, course: Course, batch: tuple[Tensor, Tensor], step: int) -> tuple[Tensor, Tensor]:
    """The cross-entropy of the step's batch, and all that is minimised. A target is a class, or a distribution."""
    config, task, schedule = course.config, course.task, course.config.train
    inputs, targets = batch
    # Most CPUs have no bf16 arithmetic, and are ten times slower in it.
    with course.served(model) as served, torch.autocast("cuda", torch.bfloat16, enabled=course.device.type == "cuda"):
        logits, routings = model.train()(inputs)
    misfit = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(0, logits.ndim - 2))
    kl = model.kl() if isinstance(model, Adapter) else sum(router.kl() for router in bayesian_routers(model))
    loss = misfit + beta(step, schedule) * (kl / task.examples)
    loss = loss + schedule.balance * sum(map(load_balancing_loss, routings))
    if served and config.machine:
        loss = loss + config.machine.weight * torch.stack(served.smooth_away).mean()
    return misfit, loss


@torch.no_grad()
def fit_posteriors(model: Model, course: Course) -> list[Posterior]:
    """Each router's, from its inputs on the first batches of the training data."""
    config, task = course.config, course.task
    if config.model.router == "dense" or isinstance(model, Adapter):
        return []
    routers = find_routers(model)
    seen: list[list[Tensor]] = [[] for _ in routers]
    with intercept(routers, lambda layer, inputs, _routing: seen[layer].append(inputs.float().cpu())):
        for step in range(min(POSTERIOR_BATCHES, max(task.rows // config.train.batch, 1))):
            model(_batch(course, step)[0])
            if sum(map(len, seen[0])) >= POSTERIOR_INPUTS:
                break
    return [Posterior.fit(torch.cat(inputs).numpy()) for inputs in seen]


def beta(step: int, schedule: Schedule) -> float:
    return schedule.beta * min(1.0, (step + 1) / max(schedule.anneal * schedule.steps, 1))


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
    torch.manual_seed(header.config.seed)
    model, state = build_model(header), {}
    if isinstance(model, Adapter):
        model.bases.append(course.task.base)  # type: ignore[attr-defined]
    if unfinished.exists():
        earlier = load_checkpoint(unfinished)
        model.load_state_dict(earlier.model.state_dict())
        devices = list(dict.fromkeys(earlier.header.devices + header.devices))
        header, state = header.model_copy(update={"step": earlier.header.step, "devices": devices}), earlier.optimizer
    elif course.config.init:
        model.load_state_dict(_initial(course.config).model.state_dict())
    elif isinstance(model, ImageModel) and model.config.init != "scratch":
        model.backbone.load_pretrained(model.config.init)
    return model, make_optimizer(model.to(course.device), header.config, state), header


def _check_finite(value: float, step: int, header: Header, out: Path) -> None:
    if not math.isfinite(value):
        kept = f"{out / UNFINISHED} still holds step {header.step}" if header.step else "Nothing had been saved"
        raise InputError(
            f"The loss became NaN or infinite at step {step}. {kept}. "
            f"Lower train.learning_rate ({header.config.train.learning_rate:g}) and train again with another --out."
        )
