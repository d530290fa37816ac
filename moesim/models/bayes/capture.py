"""Record how one of our checkpoints routes, and how sure it is, as a trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from moesim.errors import InputError
from moesim.forecast import signal_pieces
from moesim.models.bayes.access import access_probabilities
from moesim.models.bayes.checkpoint import Checkpoint, load_checkpoint, model_mapping
from moesim.models.bayes.image_data import read_images
from moesim.models.bayes.image_model import ImageModel
from moesim.models.bayes.router import Routing, bayesian_routers, join_routings
from moesim.models.bayes.text_data import read_texts
from moesim.models.bayes.transformer import KVCache
from moesim.models.capture import record
from moesim.models.capture.hidden import with_hidden
from moesim.models.device import describe_device, pick_device
from moesim.models.prompts import read_prompts
from moesim.trace import Provenance, Signal, Trace
from moesim.trace.signal import STEP

PROMPT_TOKENS = 32  # of a passage of held-out text
MAX_TOKENS = 8192  # of a request: the attention mask grows with its square
IMAGES_IN_REQUEST = 100

Request = Callable[[nn.Module], list[list[Routing]]]  # runs the model, and returns the routing of each pass


@torch.no_grad()
def capture_checkpoint(
    checkpoint: Path,
    prompts: Path,
    *,
    profile: Path | None = None,
    new_tokens: int = 128,
    requests: int | None = None,
    sample: bool = False,
    forecasts: bool = True,
    pool_variance: bool = False,
    seed: int = 0,
    device: str = "auto",
    command: str = "",
    hidden: int = 0,
) -> Trace:
    """Run a checkpoint that `moesim train` wrote. The caller saves the trace.

    `prompts` is a file of prompts, which the token model continues, or a data folder as `moesim train` takes it,
    whose test split is replayed. `profile` is another such, to be the profile in place of half of `prompts`. `requests`
    limits how many are taken from each. `sample` routes each token on a draw from the posterior, in place of the
    expected score. `command` goes into the provenance.
    `hidden` is the most bytes of the routers' inputs to keep.
    """
    where = pick_device(device)
    loaded = load_checkpoint(checkpoint, where)
    header, model = loaded.header, loaded.model
    router, bayesian = header.config.model.router, bool(bayesian_routers(model))
    if router == "dense":
        raise InputError(f"{checkpoint} is a dense model, which has no routing. Capture one that has a router.")
    if sample and not bayesian:
        raise InputError(f"{checkpoint} has a {router} router, which has no posterior to sample. Leave out --sample.")
    torch.manual_seed(seed)
    # To the recorder, a row of the input is a request.
    called = nn.Sequential(nn.Flatten(0, 1), model) if isinstance(model, ImageModel) else model
    routings = []  # [requests][layers]
    profiled = _requests(loaded, profile, new_tokens, where)[:requests] if profile else []
    with record(called) as recorder:
        for request in profiled + _requests(loaded, prompts, new_tokens, where)[:requests]:
            with recorder.batch(), _sampling(model, sample):
                routings.append(join_routings(request(called)))
    provenance = Provenance(
        model=f"bayes-{header.config.model.kind}" if bayesian else f"{router}-{header.config.model.kind}",
        data=f"the test split of {prompts.resolve().name}" if prompts.is_dir() else prompts.name,
        device=describe_device(where),
        seed=seed,
        command=command,
        config=model_mapping(model),
        notes={
            "routed_on": "posterior sample" if sample else "expected score" if bayesian else "logits",
            "trained_on": header.devices,
            "training": header.config.model_dump(exclude={"data"}) | {"data": header.data, "steps_done": header.step},
        },
    )
    trace = recorder.trace(forecasts, provenance, pool_variance, len(profiled), loaded.posteriors)
    trace = with_hidden(trace, recorder.take(), hidden) if hidden else trace
    return replace(trace, signals=trace.signals | {"access": _access(trace, routings)}) if bayesian else trace


@contextmanager
def _sampling(model: nn.Module, sample: bool) -> Iterator[None]:
    """It ends before the recorder asks the routers for next-gate guesses, which a draw would only blur."""
    for router in bayesian_routers(model):
        router.sample = sample
    yield
    for router in bayesian_routers(model):
        router.sample = False


def _access(trace: Trace, routings: list[list[Routing]]) -> Signal:
    def values(request: int, tokens: slice) -> np.ndarray:
        first = tokens.start - trace.bounds[request]
        layers = [access_probabilities(r.mean[first:], r.variance[first:], trace.top_k) for r in routings[request]]
        return torch.stack(layers, 1).numpy()

    return Signal.encode(signal_pieces(trace, values), trace.layers, trace.experts, STEP)


def _requests(loaded: Checkpoint, source: Path, new_tokens: int, device: torch.device) -> list[Request]:
    if isinstance(loaded.model, ImageModel):
        if not source.is_dir():
            raise InputError(f"{source} is not a folder. For an image model, give --prompts its folder of images.")
        pixels = read_images(source, loaded.model.config.pixels)[0]["test"].pixels
        shuffled = pixels[torch.randperm(len(pixels))].to(device)  # folders are read class by class
        return [partial(_classify, images) for images in shuffled.split(IMAGES_IN_REQUEST)]
    tokenizer = loaded.tokenizer
    if not source.is_dir():
        prompts = {prompt.place: tokenizer.encode(prompt.text).ids for prompt in read_prompts(source)}
        for place, tokens in prompts.items():
            _check_length(place, len(tokens) + new_tokens)
        return [partial(_generate, torch.tensor([each], device=device), new_tokens) for each in prompts.values()]
    length = PROMPT_TOKENS + new_tokens - 1  # as in generating, the last new token is not fed back
    _check_length(str(source), length)
    texts = [torch.tensor(each.ids, device=device) for each in tokenizer.encode_batch_fast(read_texts(source)["test"])]
    passages = [passage for text in texts for passage in text.split(length) if len(passage) == length]
    if not passages:
        raise InputError(f"{source}: no file's last twentieth has {length} tokens. Add text, or lower --new-tokens.")
    return [partial(_follow, passages[index][None]) for index in torch.randperm(len(passages))]


def _check_length(place: str, tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(
            f"{place}: a request of {tokens:,} tokens is past the limit of {MAX_TOKENS:,}. "
            "Shorten the prompt, or lower --new-tokens."
        )


def _classify(images: Tensor, model: nn.Module) -> list[list[Routing]]:
    return [model(images[None])[1]]


def _follow(passage: Tensor, model: nn.Module) -> list[list[Routing]]:
    cache = KVCache()
    return [model(part, cache)[1] for part in passage.tensor_split([PROMPT_TOKENS], dim=1)]


def _generate(tokens: Tensor, new_tokens: int, model: nn.Module) -> list[list[Routing]]:
    cache, passes = KVCache(), []
    for _ in range(new_tokens):
        logits, routings = model(tokens, cache)
        passes.append(routings)
        tokens = logits[:, -1].softmax(-1).multinomial(1)
    return passes
