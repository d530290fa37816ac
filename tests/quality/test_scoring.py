import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from simulating import run
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moesim.errors import InputError
from moesim.folder import Folder
from moesim.forecast import choose_profile
from moesim.models.bayes.checkpoint import Header, build_model, load_checkpoint, save_checkpoint
from moesim.models.bayes.image_data import read_images
from moesim.models.bayes.text_data import learn_tokenizer
from moesim.models.capture import Routing, find_routers, intercept, record
from moesim.policies import Routing as RoutingPolicy
from moesim.quality.scoring import QualityOptions, measure_quality, quality_figures
from moesim.trace import Provenance, Trace, load_trace, save_trace

PROMPT, LENGTH = 3, 9
TOKENS = torch.randint(2, 32, (8, LENGTH), generator=torch.Generator().manual_seed(0))
REPLAYED = TOKENS[~choose_profile(8, 0)]
SYSTEM = {
    "hardware": {"pcie": {"bandwidth": "1 MB/s", "latency": "0 us"}},
    "costs": {"shared": "1 ms", "expert": "1 ms"},
    "budget": {"experts": "50%"},
}
UNCHANGED = {"routing": {"name": "cache-prior", "strength": 0}}  # lossy in name, so it runs live
TOP_1 = {"routing": {"name": "dynamic-k", "by": "fixed", "mean_k": 1}}


def saved(folder, family="granitemoe"):
    """A model, and a scenario on its trace."""
    model = tiny_model(family)
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(32)}, "2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    with torch.no_grad(), record(model) as recorder:
        model(TOKENS)
    trace = recorder.trace(False, Provenance(str(folder), config=model.config.to_dict()))
    trace.prompt_tokens[:] = PROMPT
    save_trace(trace, folder / "trace.safetensors")
    return model, SYSTEM | {"trace": folder / "trace.safetensors"}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("granite"))


def measured(scenario, folder, policies, changes=None, **trial):
    with Folder.open(folder / "out", "results", lambda _: []) as held:
        results = measure_quality(scenario | {"policies": policies}, held, QualityOptions(**trial), changes)
    return results.table.set_index("policy")


@torch.no_grad()
def outputs(model, change=lambda routing: routing):
    """Log-probabilities at the replayed decode tokens that have a next one, changing the routing of decode tokens."""
    decode = (torch.arange(LENGTH) >= PROMPT).repeat(4)[:, None]

    def visit(layer, inputs, routing):
        return Routing(*(torch.where(decode, *pair) for pair in zip(change(routing), routing, strict=True)))

    with intercept(find_routers(model), visit):
        return model(REPLAYED).logits[:, PROMPT:-1].log_softmax(-1)


def perplexity(logs):
    return float((-logs.gather(2, REPLAYED[:, PROMPT + 1 :, None])).mean().exp())


@pytest.mark.parametrize(
    "changes",
    [{}, {"workload": {"concurrency": 2, "max_batch_tokens": 2}}, {"workload": {"prefilled": True, "concurrency": 3}}],
)
def test_exact_routing_reproduces_the_unmodified_models_loss(granite, tmp_path, changes):
    model, scenario = granite
    table = measured(scenario, tmp_path, {"exact": {"routing": "exact"}, "live": UNCHANGED}, changes, shards=2)
    labels = REPLAYED.clone()
    labels[:, : PROMPT + 1] = -100
    loss = model(REPLAYED, labels=labels).loss.item()
    assert np.log(table.perplexity).tolist() == pytest.approx([loss, loss], abs=1e-5)
    assert table.kl.abs().max() < 1e-5 and table.scored_tokens.tolist() == [20, 20]
    for column in ("total_s", "tpot_p99_ms", "misses", "requests"):
        assert table[column]["live"] == pytest.approx(table[column]["exact"])


def test_dropped_experts_cost_what_they_do_in_one_pass_of_the_model(granite, tmp_path):
    model, scenario = granite
    row = measured(scenario, tmp_path, {"one": TOP_1}, shards=2).loc["one"]
    exact = outputs(model)
    logs = outputs(model, lambda routing: routing._replace(weights=routing.weights * torch.tensor([1, 0])))
    assert (row.perplexity, row.mean_k) == pytest.approx((perplexity(logs), 1), rel=1e-4)
    assert row.kl == pytest.approx(float((exact.exp() * (exact - logs)).sum(-1).mean()), rel=0.02)
    assert row.perplexity_low < row.perplexity < row.perplexity_high and row.lossy


class Next(RoutingPolicy):
    name = "test-next-experts"
    lossy = True

    def reroute(self, routed):
        return (routed.ids + (np.arange(len(routed.ids)) < routed.decoding)[:, None]) % 8


@pytest.mark.parametrize(("family", "normalises"), [("mixtral", True), ("olmoe", False)])
def test_swapped_experts_are_weighed_as_the_model_would_and_set_the_latency(tmp_path, family, normalises):
    model, scenario = saved(tmp_path, family)
    row = measured(scenario, tmp_path, {"next": {"routing": "test-next-experts"}}).loc["next"]
    chosen = []

    def swap(routing):
        ids = (routing.ids + 1) % 8
        chosen.append(torch.where((torch.arange(LENGTH) >= PROMPT).repeat(4)[:, None], ids, routing.ids))
        weights = routing.logits.softmax(-1).gather(1, ids)
        return Routing(routing.logits, weights / weights.sum(1, keepdim=True) if normalises else weights, ids)

    assert row.perplexity == pytest.approx(perplexity(outputs(model, swap)), rel=1e-4)
    ids = list(torch.stack(chosen, 1).unflatten(0, (4, LENGTH)).numpy())
    saved_trace = load_trace(scenario["trace"])
    profile = np.split(saved_trace.ids[saved_trace.tokens_of(saved_trace.profile)], 4)
    trace = Trace.from_requests(profile + ids, 8, prompt_tokens=np.full(8, PROMPT), profile=np.arange(8) < 4)
    assert row.misses == run(trace, {}, {"budget.experts": "50%"}).figures["misses"]


def test_quantised_copies_cost_more_with_fewer_bits(granite, tmp_path):
    policies = {
        str(bits): {"miss": {"name": "low-precision", "bits": bits, "full": 0, "skip": 1}} for bits in (8, 4, 2)
    }
    table = measured(granite[1], tmp_path, policies)
    assert 0 < table.kl["8"] < 1e-3 < table.kl["2"] and table.kl["8"] < table.kl["4"] < table.kl["2"]


def test_a_checkpoint_is_scored_on_the_held_out_part_of_its_data(tmp_path, cli):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("".join(np.random.default_rng(0).choice(list("abc d"), 7000)))
    shape = {"kind": "token", "vocabulary": 256, "hidden": 8, "heads": 2, "layers": 1, "expert_hidden": 4, "experts": 4}
    tokenizer = learn_tokenizer(["a"], 256).to_str()
    header = Header(config={"model": shape}, data="data", fingerprint="", tokenizer=tokenizer)
    save_checkpoint(checkpoint := tmp_path / "model.safetensors", build_model(header), header)
    scenario = tmp_path / "s.yaml"
    scenario.write_text(
        "model: {layers: 1, experts: 4, top_k: 2, expert_size: 1 MB}\ncosts: {expert: 1 ms}\n"
        "policies: {exact: {}, fewer: {routing: dynamic-k}}"
    )
    result = cli("quality", scenario, "--out", tmp_path / "out", "--no-report")
    assert result.code == 2 and "Add --model" in result.err
    options = ("--model", checkpoint, "--data", tmp_path / "data", "--no-report")
    assert cli("quality", scenario, "--out", tmp_path / "out", *options).code == 0
    table = pd.read_csv(tmp_path / "out/results.csv")
    assert table.mean_k.tolist() == pytest.approx([2, 1.5], abs=0.1) and table.scored_tokens.tolist() == [127, 127]
    assert "--force" in cli("quality", scenario, "--out", tmp_path / "out", *options).err


def test_an_image_model_is_scored_by_accuracy(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    for index, image in enumerate(pixels):
        (folder := tmp_path / "data" / ("train" if index < 22 else "test") / str(index % 2)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(folder / f"{index}.png")
    shape = {"kind": "image", "width": 1, "pixels": 8, "upscale": 4, "experts": 4}
    header = Header(config={"model": shape}, data="data", fingerprint="", classes=["0", "1"])
    save_checkpoint(checkpoint := tmp_path / "model.safetensors", build_model(header), header)
    scenario = SYSTEM | {"model": {"layers": 1, "experts": 4, "top_k": 2, "expert_size": "1 kB"}, "profile": "0%"}
    table = measured(scenario, tmp_path, {"exact": {}, "one": TOP_1}, model=str(checkpoint), data=tmp_path / "data")
    images = read_images(tmp_path / "data", 8)[0]["test"]
    right = load_checkpoint(checkpoint).model(images.pixels)[0].argmax(1) == images.labels
    assert table.accuracy["exact"] == right.float().mean() and table.kl["one"] > 0 and "perplexity" not in table


def test_given_text_replaces_the_trace(granite, tmp_path):
    model, scenario = granite
    tokens = torch.randint(2, 32, (2, 160), generator=torch.Generator().manual_seed(0))
    (tmp_path / "a.txt").write_text("\r\n".join(map(str, tokens.flatten().tolist())), encoding="utf-8-sig")
    row = measured(scenario, tmp_path, {"exact": {}}, data=tmp_path / "a.txt").loc["exact"]
    losses = -model(tokens).logits[:, 32:-1].log_softmax(-1).gather(2, tokens[:, 33:, None]).mean((1, 2))
    assert (losses - np.log(row.perplexity)).abs().min() < 1e-5  # the other passage is the profile


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"workload.output_tokens": 3}, "at its own length"), ({"workload.concurrency": 5}, "4 or fewer")],
)
def test_a_workload_that_is_not_the_traces_own_is_refused(granite, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        measured(granite[1], tmp_path, {"one": TOP_1}, changes)


def test_another_model_than_the_traces_is_refused(granite, tmp_path):
    saved(tmp_path, "qwen3_moe")
    with pytest.raises(InputError, match="not the model"):
        measured(granite[1], tmp_path, {"one": TOP_1}, model=str(tmp_path))


def test_the_interval_is_a_paired_t_interval_over_requests():
    rng = np.random.default_rng(0)
    exact = rng.random((40, 4))
    metrics = exact + 0.01 * rng.random((40, 4))
    row = quality_figures(metrics, exact, np.arange(40) // 8)
    paired = stats.ttest_rel(*(each[:, 0].reshape(5, 8).mean(axis=1) for each in (metrics, exact)))
    expected = np.exp(exact[:, 0].mean() + np.array(paired.confidence_interval()))
    assert [row["perplexity_low"], row["perplexity_high"]] == pytest.approx(expected)
