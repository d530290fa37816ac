"""The figures of docs/findings/uncertainty.md for routers that were trained beside a machine, each beside its controls.

python benchmarks/machine.py train TEXT FOLDER [SEED ...]
python benchmarks/machine.py token TEXT FOLDER [SPLIT]   # scores what `train` wrote, by default on the test split
python benchmarks/machine.py text TEXT FOLDER            # writes the adapter's data
python benchmarks/machine.py granite TEXT TRACE          # on a book, on code, and on the trace's replayed requests

TEXT is the folder of the token model's text.
"""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional as F

import moesim
from moesim.models.bayes import runs
from moesim.models.bayes.adapted import load_adapted
from moesim.models.bayes.checkpoint import Checkpoint, load_checkpoint, model_mapping
from moesim.models.bayes.config_file import load_config
from moesim.models.bayes.machine import Machine
from moesim.models.bayes.metrics import DEAD_LOAD
from moesim.models.bayes.router import Routing, join_routings
from moesim.models.bayes.token_task import TokenTask
from moesim.models.capture import find_routers, intercept
from moesim.trace import Provenance, Trace, load_trace

ROOT, LIBRARY = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COUNTED = {"resident": "misses", "near": "internode_bytes"}
FLAT = (0.25, 0.35, 0.5)  # bonuses to the plain model's gate weights, which span the other rows' perplexities
BATCH = 16


def train(text: Path, folder: Path, *seeds: str) -> None:
    """For each seed, the first steps, and then the three runs that go on from them. Finished runs are kept."""
    for seed in seeds or "012":
        for name in ("start", "plain", *COUNTED):
            start = {} if name == "start" else {"init": str(folder / f"start-{seed}" / runs.FINAL)}
            config = load_config(ROOT / "scenarios" / "train" / f"token-{name}.yaml", {"seed": int(seed)} | start)
            if not ((out := folder / f"{name}-{seed}") / runs.FINAL).exists():
                print(out, runs.train(config, text, out, "cpu", False, lambda *_: None), sep="\n", flush=True)


def token(text: Path, folder: Path, split: str = "test") -> None:
    """Each seed's figures, against its plain model routed exactly, and then their means with 95% intervals."""
    seeds = sorted(path.name.removeprefix("plain-") for path in folder.glob("plain-*"))
    table = pd.DataFrame(row for seed in seeds for row in _rows(text, folder, seed, split))
    print(table.round(3).to_string(index=False))
    print(table.drop(columns="seed").groupby(["machine", "routing"], sort=False).agg(_interval).to_string())


def _rows(text: Path, folder: Path, seed: str, split: str) -> Iterator[dict]:
    plain = load_checkpoint(folder / f"plain-{seed}" / runs.FINAL)
    windows = TokenTask(plain.model.config, text, torch.device("cpu"), plain.tokenizer).windows(split, 10**5)
    windows = windows[: len(windows) // BATCH * BATCH]
    for name in COUNTED:
        scores = {"exact": _score(plain, name, windows, 0.0)}
        scores |= {f"flat {bonus}": _score(plain, name, windows, bonus) for bonus in FLAT}
        flat = pd.DataFrame(scores).T
        scores |= {f"by {by}": _score(plain, name, windows, FLAT[0], by) for by in ("posterior", "margin")}
        scores["trained"] = _score(load_checkpoint(folder / f"{name}-{seed}" / runs.FINAL), name, windows)
        for routing, score in scores.items():
            rise = 100 * (score["perplexity"] / scores["exact"]["perplexity"] - 1)
            level = _flat_count(flat, score["perplexity"])
            ratios = {"fewer": scores["exact"]["count"] / score["count"], "than flat": level / score["count"]}
            yield {"machine": name, "routing": routing, "seed": seed, "perplexity %": rise} | ratios | score


def _flat_count(flat: pd.DataFrame, perplexity: float) -> float:
    """The flat bonus's count at that perplexity. A small bonus costs about the square of what it saves."""
    roots = np.sqrt(np.maximum(np.append(flat["perplexity"], perplexity) - flat["perplexity"].iloc[0], 0))
    return float(np.exp(np.interp(roots[-1], roots[:-1], np.log(flat["count"]), right=np.nan)))


def _score(
    checkpoint: Checkpoint, name: str, windows: Tensor, bonus: float | None = None, by: str = ""
) -> dict[str, float]:
    """Run the model beside a machine, by default with its bonus. `by` scales each token's bonus, keeping the mean."""
    scenario = ROOT / "scenarios" / f"quality-{name}.yaml"
    machine, model = Machine.of(scenario), checkpoint.model
    if bonus is not None:
        machine.policy.bonus = bonus

    def scale(layer: int, inputs: Tensor, routing: Routing) -> None:
        if by == "posterior":
            factor = np.sqrt(checkpoint.posteriors[layer].variance(inputs.numpy()))
        else:
            factor = 1 / (0.5 - routing.logits.topk(3).values.diff()[:, 1].numpy())
        machine.policy.bonus = bonus * factor / factor.mean()

    losses, passes = [], []
    with intercept(find_routers(model) if by else [], scale), machine.beside(model, windows.shape[1] - 1):
        for batch in windows.split(BATCH):
            logits, routings = model(batch[:, :-1])
            losses.append(F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()))
            passes.append(routings)
    ids = torch.stack([routing.ids for routing in join_routings(passes)], 1).unflatten(0, (len(windows), -1))
    return {"perplexity": float(torch.stack(losses).mean().exp())} | _simulate(ids.numpy(), model, name, scenario)


def _simulate(ids: np.ndarray, model: nn.Module, name: str, scenario: Path) -> dict[str, float]:
    """The simulator's count for a token, from the experts that ran: `[windows, tokens, layers, k]`."""
    workload = {"requests": len(ids), "prefilled": True}
    if name == "near":
        # `Machine` deals sequences to the 2 nodes in turn, and the simulator to the 8 GPUs.
        ids = ids[np.arange(len(ids)).reshape(-1, 4, 2).swapaxes(1, 2).ravel()]
        workload |= {"concurrency": len(ids), "start": "together"}
    shape = model_mapping(model)
    trace = Trace.from_requests(list(ids), shape["experts"], provenance=Provenance(model="token", config=shape))
    figures = moesim.build(scenario, {"trace": trace, "workload": workload}, "exact").run().figures
    loads = np.stack([np.bincount(layer.ravel(), minlength=shape["experts"]) for layer in np.moveaxis(ids, 2, 0)])
    return {
        "count": figures[COUNTED[name]] / ids[..., 0, 0].size,
        "imbalance": figures["load_imbalance"],
        "dead experts": int((loads < DEAD_LOAD * loads.mean()).sum()),
    }


def _interval(values: pd.Series) -> str:
    return f"{values.mean():.2f} ± {stats.t.ppf(0.975, len(values) - 1) * values.sem():.2f}"


def _served(model: nn.Module, machine: Machine, windows: Tensor, bonus: float | None) -> tuple[Tensor, float]:
    """The logits, and a token's misses."""
    machine.policy.bonus = bonus
    with machine.beside(model, windows.shape[1]) as served:
        logits = model(windows)[0]
    return logits, np.concatenate(served.away).sum() / windows.numel()


def text(books: Path, folder: Path, characters: int = 30_000) -> None:
    """Equal parts of prose, code and the profile requests of the Granite trace."""
    from transformers import AutoTokenizer

    trace, tokenizer = load_trace(ROOT / "traces" / "granite-chat.safetensors"), AutoTokenizer.from_pretrained(GRANITE)
    parts = {
        "chat": tokenizer.decode(trace.token_ids[trace.tokens_of(trace.profile)].tolist()),
        "prose": (books / "inaugural.txt").read_text()[-characters:],
        "code": "".join(path.read_text()[3000:4000] for path in sorted(LIBRARY.glob("[a-m]*.py")))[:characters],
    }
    folder.mkdir()
    for name, part in parts.items():
        (folder / f"{name}.txt").write_text(part)


def granite(books: Path, trace_path: Path, count: int = 8, length: int = 128) -> None:
    """Against Granite itself, routed exactly."""
    base, machine = load_adapted(GRANITE), Machine.of(ROOT / "scenarios" / "quality-adapter.yaml")
    tuned, trace = load_adapted(str(ROOT / "checkpoints" / "granite-adapter.safetensors")), load_trace(trace_path)
    own = [trace.token_ids[a:b] for a, b in zip(trace.bounds, trace.bounds[1:], strict=False)]
    own = [own[at][:length].tolist() for at in np.flatnonzero(~trace.profile) if len(own[at]) >= length]
    texts = {"own": torch.tensor(own[:: len(own) // count][:count])}
    for name, path in (("book", books / "alice29.txt"), ("code", LIBRARY / "tarfile.py")):
        texts[name] = torch.tensor(base.tokenizer.encode(path.read_text())).unfold(0, length, 16 * length)[1:][:count]
    rows = {"base, 0.016": (base, None), "base, 0.03": (base, 0.03), "adapter, 0.016": (tuned, None)}
    for name, windows in texts.items():
        exact, before = _served(base.model, machine, windows, 0.0)
        exact = exact[:, length // 2 :].float().log_softmax(-1)  # past the chat template
        for label, (pretrained, bonus) in rows.items():
            logits, away = _served(pretrained.model, machine, windows, bonus)
            kl = (exact.exp() * (exact - logits[:, length // 2 :].float().log_softmax(-1))).sum(2).mean(1).numpy()
            margin = stats.t.ppf(0.975, len(kl) - 1) * stats.sem(kl)
            print(
                name, label, f"{before / away:.2f}× fewer", f"KL {kl.mean():.4f} ± {margin:.4f}", sep=" | ", flush=True
            )


if __name__ == "__main__":
    with torch.set_grad_enabled(sys.argv[1] == "train"):
        commands = {each.__name__: each for each in (train, token, text, granite)}
        commands[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
