import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from moesim.errors import InputError
from moesim.models.bayes.checkpoint import Header, build_model, load_checkpoint, model_mapping
from moesim.models.bayes.config import Schedule
from moesim.models.bayes.config_file import load_config
from moesim.models.bayes.image_model import ResNet18
from moesim.models.bayes.optimizer import learning_rate
from moesim.models.bayes.runs import train
from moesim.models.bayes.text_data import read_texts
from moesim.models.bayes.token_task import TokenTask
from moesim.models.bayes.training import beta

SHIPPED = Path(__file__).parents[3] / "scenarios" / "train"


def interrupted(configs, kind, out, at=15):
    def stop(_router, step, *_):
        if step == at:
            raise KeyboardInterrupt

    config = load_config(configs / f"{kind}.yaml", {})
    with pytest.raises(KeyboardInterrupt):
        train(config, configs / config.data, out, "cpu", False, stop)


def test_both_models_learn(trained):
    token, image = (json.loads(trained[kind].with_name("metrics.json").read_text()) for kind in ("token", "image"))
    assert token["test"]["loss"] < math.log(14) / 2  # the text has 14 distinct bytes
    assert image["test"]["accuracy"] > 0.9
    assert token["trained_on"][0].startswith("CPU")


@pytest.mark.parametrize("kind", ["token", "image"])
def test_a_resumed_run_ends_bit_for_bit_where_an_unbroken_one_does(cli, configs, trained, tmp_path, kind):
    interrupted(configs, kind, tmp_path)
    done = cli("train", configs / f"{kind}.yaml", "--out", tmp_path, "--device", "cpu")
    assert (done.code, "step 10:" in done.err, "step 20:" in done.err) == (0, False, True)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == trained[kind].read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".moesim", "checkpoint.safetensors", "metrics.json"]


def test_an_earlier_run_is_neither_replaced_nor_resumed_with_other_settings(cli, configs, trained, tmp_path):
    assert "--force" in cli("train", configs / "token.yaml", "--out", trained["token"].parent).err
    interrupted(configs, "token", tmp_path)
    again = ("train", configs / "token.yaml", "--out", tmp_path)
    assert "model.experts 4, not 5" in cli(*again, "--set", "model.experts=5").err
    assert "model.kind token, not image" in cli("train", configs / "image.yaml", "--out", tmp_path).err
    assert "other data" in cli(*again, "--data", Path(__file__)).err
    assert cli(*again, "--set", "train.steps=1", "--force").code == 0
    assert load_checkpoint(tmp_path / "checkpoint.safetensors").header.step == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("metrics.json", []), ("checkpoint.safetensors", []), ("dense/metrics.json", ["--compare"])],
)
def test_the_users_file_is_not_replaced_even_by_force(cli, configs, tmp_path, name, options):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    refused = cli("train", configs / "token.yaml", "--out", tmp_path, "--force", *options)
    assert (refused.code, f"{path} was not written by moesim" in refused.err) == (2, True)
    assert ([each for each in tmp_path.rglob("*") if each.is_file()], path.read_text()) == ([path], "mine")


def test_a_run_with_no_manifest_is_known_by_its_content_and_resumes(cli, configs, trained, tmp_path):
    interrupted(configs, "token", tmp_path)
    shutil.rmtree(tmp_path / ".moesim")
    assert "step 10:" not in cli("train", configs / "token.yaml", "--out", tmp_path, "--device", "cpu").err
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == trained["token"].read_bytes()


def test_a_nan_stops_the_run_and_the_last_good_checkpoint_survives(cli, configs, tmp_path, monkeypatch):
    interrupted(configs, "token", tmp_path)
    good = (tmp_path / "unfinished.safetensors").read_bytes()
    monkeypatch.setattr("moesim.models.bayes.training.learning_rate", lambda *_: 1e30)
    stopped = cli("train", configs / "token.yaml", "--out", tmp_path)
    assert (stopped.code, "NaN" in stopped.err, "holds step 10" in stopped.err) == (2, True, True)
    assert (tmp_path / "unfinished.safetensors").read_bytes() == good


def test_the_comparison_counts_the_operations_that_each_router_runs(cli, configs, tmp_path):
    assert cli("train", configs / "token.yaml", "--out", tmp_path, "--compare", "--set", "train.steps=2").code == 0
    flops = pd.read_csv(tmp_path / "routers.csv", index_col="router")["mflops"] * 1e6
    gate, expert = 2 * 2 * 16 * 4, 2 * 2 * (2 * 16 * 16)  # two operations a weight, in two layers
    extra = {"monte-carlo": 2 * gate, "expected": 2 * gate, "top-k": gate, "switch": gate - expert, "dense": 0}
    assert (flops - flops["dense"]).to_dict() == pytest.approx(extra)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("token", ["--data", "empty"], "there is no text"),
        ("image", ["--data", "empty"], "found 0 images"),
        ("token", ["--data", "absent"], "no such folder"),
        ("token", ["--data", "binary"], "photo.jpg: this is not UTF-8"),
        ("token", ["--set", "model.context=5000"], "too little text"),
        ("token", ["--set", "model.layer=3"], "Did you mean 'layers'"),
        ("token", ["--set", "model.top_k=4"], "less than experts"),
        ("token", ["--set", "model.kind=text"], "no kind 'text'"),
        ("token", ["--set", "model.hidden=16384", "--set", "model.expert_hidden=65536"], "past the limit"),
        ("token", ["--device", "cuda:99"], "no such device"),
        ("image", ["--set", "model.init=absent.safetensors"], "ResNet-18"),
    ],
)
def test_bad_input_gets_one_message(cli, configs, tmp_path, monkeypatch, kind, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("binary").mkdir()
    Path("binary/photo.jpg").write_bytes(b"\xff\xd8")
    refused = cli("train", configs / f"{kind}.yaml", *arguments)
    assert (refused.code, refused.err.count("\n"), message in refused.err) == (2, 1, True), refused.err


def test_a_file_from_another_architecture_is_refused(trained, tmp_path):
    header = load_checkpoint(trained["token"]).header.model_dump_json()
    save_file({"weight": torch.ones(2)}, tmp_path / "bare.safetensors")
    save_file({"weight": torch.ones(2)}, tmp_path / "claims.safetensors", {"moesim.checkpoint": header})
    (tmp_path / "cut.safetensors").write_bytes(trained["token"].read_bytes()[:-100])
    for name, cause in (
        ("bare", "another architecture"),
        ("claims", "another architecture"),
        ("cut", "cannot be read"),
    ):
        with pytest.raises(InputError, match=cause):
            load_checkpoint(tmp_path / f"{name}.safetensors")


def test_pretrained_weights_load_without_their_classifier(tmp_path):
    given, fresh = ResNet18(2), ResNet18(2)
    save_file(given.state_dict() | {"fc.bias": torch.ones(1000)}, tmp_path / "resnet.safetensors")
    fresh.load_pretrained(str(tmp_path / "resnet.safetensors"))
    assert torch.equal(fresh.layer4[1].conv2.weight, given.layer4[1].conv2.weight)


def test_the_splits_of_a_text_are_disjoint_however_it_was_saved(tmp_path):
    text = "".join(f"{line:03} é\n" for line in range(100))
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    assert read_texts(tmp_path) == {"train": [text[:540]], "validation": [text[540:570]], "test": [text[570:]]}


def test_the_targets_are_the_next_tokens(configs):
    task = TokenTask(load_config(configs / "token.yaml", {}).model, configs / "text", torch.device("cpu"))
    inputs, targets = task.batch(torch.tensor([0, task.rows - 1]))
    assert inputs.shape == (2, 8)
    assert torch.equal(inputs[:, 1:], targets[:, :-1])


def test_beta_rises_to_its_value_and_stays():
    assert [beta(step, Schedule(steps=8, anneal=0.5, beta=2)) for step in range(6)] == [0.5, 1, 1.5, 2, 2, 2]


@pytest.mark.parametrize(
    ("cooldown", "rates"), [(1, [2, 4, 3.2, 2.4, 1.6, 0.8]), (0.25, [2, 4, 4, 4, 4, 2]), (0, [2, 4, 4, 4, 4, 4])]
)
def test_the_rate_warms_up_stays_and_cools_down(cooldown, rates):
    schedule = Schedule(steps=6, learning_rate=4, warmup=1 / 3, cooldown=cooldown)
    assert [learning_rate(step, schedule) for step in range(6)] == pytest.approx(rates)


def test_a_run_from_a_checkpoint_takes_the_batches_that_come_after_that_runs(configs, tmp_path, monkeypatch):
    dealt, batch = [], TokenTask.batch
    monkeypatch.setattr(TokenTask, "batch", lambda task, rows: dealt.append(rows.tolist()) or batch(task, rows))

    def rows_of(out, steps, **changes):
        dealt.clear()
        config = load_config(configs / "token.yaml", {"train.steps": steps} | changes)
        train(config, configs / "text", tmp_path / out, "cpu", False, lambda *_: None)
        return dealt[:steps]

    first = rows_of("first", 2)
    assert first + rows_of("rest", 2, init=str(tmp_path / "first" / "checkpoint.safetensors")) == rows_of("whole", 4)


def test_the_config_for_a_gpu_is_a_model_worth_simulating():
    with torch.device("meta"):
        model = build_model(Header(config=load_config(SHIPPED / "token-gpu.yaml", {}), data="", fingerprint=""))
    assert (model_mapping(model)["layers"], model_mapping(model)["experts"]) == (12, 32)
    assert sum(each.numel() for each in model.parameters()) > 100e6


def test_a_resumed_run_gives_each_gpu_the_seeds_that_an_unbroken_one_does(configs, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", (seeds := []).append)
    interrupted(configs, "token", tmp_path, at=12)
    unbroken = seeds[-2:]  # of the steps after the save
    seeds.clear()
    interrupted(configs, "token", tmp_path, at=12)
    assert seeds[1:] == unbroken and len(set(unbroken)) == 2


@pytest.mark.parametrize(
    "path",
    [*sorted(SHIPPED.glob("image*")), SHIPPED / "token.yaml", SHIPPED / "token-quick.yaml"],
    ids=lambda path: path.stem,
)
def test_the_shipped_configs_have_the_stated_shapes(path):
    config = load_config(path, {})
    with torch.device("meta"):
        shape = model_mapping(build_model(Header(config=config, data="", fingerprint="", classes=["class"] * 100)))
    assert (shape["experts"], shape["top_k"]) == (16, 2)
    if config.model.kind == "image":
        assert shape["expert_params"] == 8612
    else:
        routed = 6 * 16 * shape["expert_params"]
        assert routed / (routed + shape["shared_params"]) > 0.85
