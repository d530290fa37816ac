"""The figures of docs/findings/uncertainty.md for a change of traffic, each beside its controls.

python benchmarks/uncertainty.py capture granite|writing|reading FOLDER [TEXT]    # writes what the others read
python benchmarks/uncertainty.py variance|coverage|triggers|caches|harm granite|writing|reading FOLDER

`writing` is the token model continuing prompts, and `reading` the same model following real text. TEXT is the folder
that it was trained on.
"""

import json
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from rich.progress import Progress
from scipy.stats import mannwhitneyu, spearmanr

import moesim
from moesim.forecast import regression, signals
from moesim.forecast.layer import LayerForecast
from moesim.models.bayes.capture import capture_checkpoint
from moesim.models.bayes.checkpoint import load_checkpoint
from moesim.models.capture import Routing, find_routers, intercept, record
from moesim.models.capture.assemble import assemble
from moesim.models.capture.generate import Capture
from moesim.models.capture.pretrained import load_pretrained
from moesim.models.prompts import Sampling, read_prompts
from moesim.policies.cache.posterior import Posterior
from moesim.policies.drift import FEWEST_REQUESTS, by_request, has_changed
from moesim.policies.history import History
from moesim.trace import Provenance, Trace, load_trace, save_trace
from moesim.trace.coverage import measure, missing_tails, outcomes, ranked_sets, tail_for

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHECKPOINT = Path(__file__).parents[1] / "checkpoints" / "bayes-token.safetensors"
PROMPTS = Path(__file__).with_name("prompts")
KINDS = ("familiar", "code", "maths", "languages")
FORECASTS = ("forecast.1", "forecast.4", "forecast.token")
RNG = np.random.default_rng(0)


class ByMargin(LayerForecast):
    """The only measure of uncertainty is the gap between the k-th predicted logit and the next."""

    def _error_predictors(self, belief, expected_size):
        gap = np.diff(np.sort(belief.mean[:, :, 0])[..., -self._top_k - 1 :][..., :2])[..., 0]
        return np.stack([np.ones_like(gap), np.log(gap + 0.05)], 2)


class Untempered(LayerForecast):
    """The posterior alone: a request's earlier outcomes set no temperature."""

    def __call__(self, span):
        with patch.object(regression, "TEMPERATURE_PRECISION", np.inf):
            return super().__call__(span)


VARIANTS = {"posterior": LayerForecast, "constant": LayerForecast, "margin": ByMargin, "untempered": Untempered}


def capture(model: str, folder: Path, text: str = "") -> None:
    """A trace for each variant, whose profile is prose, and whose later requests are of one kind after another."""
    folder.mkdir(exist_ok=True)
    make, kinds = {"granite": _granite, "writing": _writing, "reading": _reading}[model](folder, Path(text))
    (folder / f"{model}.json").write_text(json.dumps(kinds))
    for name, forecast in VARIANTS.items():
        if not (path := folder / f"{model}-{name}.safetensors").exists():
            with patch.object(signals, "LayerForecast", forecast):
                save_trace(make(name == "constant"), path)


def _granite(folder: Path, _text: Path):
    """The routers' variance is a default capture's, which owes nothing to these prompts."""
    prompts = [(kind, each) for kind in ("profile", *KINDS) for each in read_prompts(PROMPTS / f"{kind}.txt")]
    kinds, texts = zip(*prompts, strict=True)
    run = Capture(load_pretrained(GRANITE), texts, Sampling(72, len(texts)), folder / "parts")
    run.generate(quiet := Progress(disable=True))
    posteriors = list(run._prose_posteriors(quiet))
    config = run.pretrained.config
    options = {"cut_loops": True, "profile": kinds.count("profile"), "posteriors": posteriors}
    return lambda pooled: assemble(
        run.parts, run._gates, Provenance(model=GRANITE, config=config), pooled, **options
    ), kinds


def _passages(text: Path, length: int, each: int = 48) -> list[tuple[str, str]]:
    """Kinds, and passages of that many characters from the token model's test split and from Python's library."""
    prose = "\n".join(path.read_text()[-(path.stat().st_size // 21) :] for path in sorted(text.iterdir()))
    code = "\n".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[n-z]*.py")))
    passages = []
    for source, kinds in ((prose, ("profile", "familiar")), (code, ("code",))):
        places = length * RNG.permutation(len(source) // length)
        pairs = zip(np.repeat(kinds, each), places, strict=False)
        passages += [(str(kind), source[at : at + length]) for kind, at in pairs]
    return passages


@torch.no_grad()
def _reading(_folder: Path, text: Path):
    """Passages of 96 tokens."""
    checkpoint, (kinds, passages) = load_checkpoint(CHECKPOINT), zip(*_passages(text, 600), strict=True)
    with record(checkpoint.model) as recorder:
        checkpoint.model(torch.tensor([checkpoint.tokenizer.encode(each).ids[:96] for each in passages]))
    options = {"profile": kinds.count("profile"), "posteriors": checkpoint.posteriors}
    return lambda pooled: recorder.trace(pool_variance=pooled, **options), kinds


def _writing(folder: Path, text: Path, each: int = 48):
    """Prompts of 150 characters, which the model continues for 64 tokens."""
    prompts = _passages(text, 150, each)
    prompts += [(kind, line) for kind in KINDS[2:] for line in (PROMPTS / f"{kind}.txt").read_text().splitlines()]
    for name, part in (("profile", prompts[:each]), ("later", prompts[each:])):
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for _, prompt in part))
    options = {"profile": folder / "profile.jsonl", "new_tokens": 64}

    def make(pooled: bool) -> Trace:
        return capture_checkpoint(CHECKPOINT, folder / "later.jsonl", pool_variance=pooled, **options)

    return make, [kind for kind, _ in prompts]


def _load(model: str, folder: Path, variant: str = "posterior") -> tuple[Trace, np.ndarray]:
    kinds = json.loads((folder / f"{model}.json").read_text())
    return load_trace(folder / f"{model}-{variant}.safetensors"), np.array(kinds)


def _with_interval(figure, *samples: np.ndarray, digits: int = 2) -> str:
    """95%, by drawing each sample's requests again."""
    again = [figure(*(each[RNG.integers(len(each), size=len(each))] for each in samples)) for _ in range(400)]
    return "{:.{n}f} ({:.{n}f}, {:.{n}f})".format(figure(*samples), *np.nanquantile(again, [0.025, 0.975]), n=digits)


def _auroc(familiar: np.ndarray, strange: np.ndarray) -> float:
    return mannwhitneyu(strange, familiar, method="asymptotic").statistic / (len(familiar) * len(strange))


def _rank_correlation(pairs: np.ndarray) -> float:
    return spearmanr(*pairs.T).statistic


def _uncertainties(trace: Trace) -> dict[str, np.ndarray]:
    """`[replayed requests]`, of each measure of uncertainty."""
    rates, margins, surprises = History.profile(trace).rates, [], []
    for request in np.flatnonzero(~trace.profile):
        rows = np.arange(*trace.bounds[request : request + 2])
        scores = np.sort(trace.signals["scores"].rows(rows[trace.decode[rows]].tolist())).clip(1e-4)
        margins.append(np.log(scores[..., -trace.top_k] / scores[..., -trace.top_k - 1]).mean())
        surprises.append(-np.log(rates[np.arange(trace.layers)[:, None], trace.ids[rows]]).mean())
    return {
        "posterior": trace.request_variance[~trace.profile],
        "small margin": -np.array(margins),
        "rare ids": np.array(surprises),
    }


def variance(model: str, folder: Path) -> None:
    trace, kinds = _load(model, folder)
    kinds, alone = kinds[~trace.profile], np.eye(trace.requests, dtype=bool)[~trace.profile]
    errors = np.array([1 - measure(trace, "forecast.1", [0.1], request).recall for request in alone])
    for name, uncertainty in _uncertainties(trace).items():
        groups = [kinds == kind for kind in KINDS[1:] if kind in kinds] + [kinds != "familiar"]
        cells = [_with_interval(_auroc, uncertainty[kinds == "familiar"], uncertainty[group]) for group in groups]
        print(name, *cells, _with_interval(_rank_correlation, np.column_stack([uncertainty, errors])), sep=" | ")


def coverage(model: str, folder: Path) -> None:
    """Coverage and set size at δ = 0.1, and the size at the threshold that, with hindsight, covers 0.88."""
    for name in FORECASTS:
        for variant in VARIANTS:
            trace, kinds = _load(model, folder, variant)
            tail, alone = tail_for(trace.signals[name].notes, 0.1), np.eye(trace.requests, dtype=bool)
            cells = []
            for group in (kinds == "familiar", np.isin(kinds, KINDS[1:])):
                parts = [[(p, missing_tails(p, ids)) for p, ids, _ in outcomes(trace, name, at)] for at in alone[group]]
                p, tails = map(np.concatenate, zip(*(part for request in parts for part in request), strict=True))
                counts = np.array([np.sum([((t > tail).sum(), len(t)) for _, t in each], axis=0) for each in parts])
                cells.append(_with_interval(lambda each: np.divide(*each.sum(axis=0)), counts, digits=3))
                cells += [f"{ranked_sets(p, each)[1].mean():.2f}" for each in (tail, np.quantile(tails, 0.12))]
            print(name, variant, *cells, sep=" | ")


def triggers(model: str, folder: Path) -> None:
    """How often eight requests of each kind pass for a change, and what each trigger does to a run on 8 GPUs."""
    trace, kinds = _load(model, folder)
    profile = History.profile(trace)
    for evidence in ("variance", "ids"):
        shares = []
        for kind in KINDS:
            draws = (RNG.permutation(np.flatnonzero(kinds == kind))[:FEWEST_REQUESTS] for _ in range(50))
            marks = (trace.tokens_of(np.isin(np.arange(trace.requests), each)) for each in draws)
            shares.append(np.mean([has_changed(profile, by_request(trace, m.nonzero()[0]), evidence) for m in marks]))
        print(evidence, *(f"{kind} {share:.0%}" for kind, share in zip(KINDS, shares, strict=True)), sep=" | ")
    rebalances = {name: {"rebalance": {"every": 50, "trigger": name}} for name in ("timer", "variance", "ids")}
    scenario = {
        "trace": folder / f"{model}-posterior.safetensors",
        "hardware": {"preset": "dgx-h100", "gpus": 8},
        "costs": {"shared": "30 us", "expert": "40 us"},
        "workload": {"concurrency": 4, "prefilled": True},
        "policies": {name: {"placement": "eplb", "set": each} for name, each in ({"never": {}} | rebalances).items()},
    }
    print(moesim.run(scenario)[["policy", "tpot_mean_ms", "load_imbalance", "migrated_bytes"]].to_string())


class Forgetful(Posterior):
    """Told that the traffic has changed, it forgets the profile's rates, and may also heed past tokens less."""

    name = "forgetful"

    heed: float = 1.0

    def start(self) -> None:
        super().start()
        few, many = self.predictor.weight_range
        self.predictor.weight_range = np.stack([few, few + self.heed * (many - few)])
        self.predictor.rates.seen[-1] = 1


def caches(model: str, folder: Path) -> None:
    """What a perfect detector could give the posterior cache, when all that it serves is unlike its profile."""
    trace, kinds = _load(model, folder)
    policies = {"posterior": "posterior", **{f"heed {heed}": {"name": "forgetful", "heed": heed} for heed in (1, 0.5)}}
    scenario = {
        "trace": replace(trace, profile=~np.isin(kinds, KINDS[1:])),
        "hardware": {"pcie": "pcie4-x16"},
        "costs": {"shared": "30 us", "expert": "4 us", "forecast": "5 us"},
        "budget": {"experts": "50%"},
        "workload": {"prefilled": True},
        "policies": {label: {"cache": cache} for label, cache in policies.items()},
    }
    print(moesim.run(scenario)[["policy", "misses", "tpot_mean_ms", "tpot_p99_ms"]].to_string())


@torch.no_grad()
def harm(model: str, folder: Path) -> None:
    """Whether uncertainty says what a request loses without its two lightest experts, in a quarter of the layers."""
    trace, _ = _load(model, folder)
    granite, divergences = load_pretrained(GRANITE).model, []
    torch.manual_seed(0)
    for requests in np.array_split(np.flatnonzero(~trace.profile), 5):
        rows = trace.bounds[requests, None] + np.arange(np.diff(trace.bounds)[requests].max())
        real = rows < trace.bounds[requests + 1, None]
        tokens, decode = (
            torch.tensor(trace.token_ids[rows * real]).long(),
            torch.tensor(trace.decode[rows * real] & real),
        )

        def drop(_layer: int, _inputs: torch.Tensor, routing: Routing, decode: torch.Tensor = decode) -> Routing:
            weights = routing.weights.clone()
            weights[decode.flatten() & (torch.rand(len(weights)) < 0.25), -2:] = 0
            return routing._replace(weights=weights)

        exact = granite(tokens).logits[decode].float().log_softmax(-1)
        with intercept(find_routers(granite), drop):
            changed = granite(tokens).logits[decode].float().log_softmax(-1)
        divergences += [each.mean() for each in (exact.exp() * (exact - changed)).sum(1).split(decode.sum(1).tolist())]
    for name, uncertainty in _uncertainties(trace).items():
        print(name, _with_interval(_rank_correlation, np.column_stack([uncertainty, divergences])), sep=" | ")


if __name__ == "__main__":
    commands = {each.__name__: each for each in (capture, variance, coverage, triggers, caches, harm)}
    commands[sys.argv[1]](sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
