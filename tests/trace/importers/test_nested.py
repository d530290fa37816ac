"""Home-made dumps of any nesting import, directly or by the command that the refusal prints."""

import csv
import gzip
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from dumping import IDS, followed, holds, npy, routing

REAL = routing(24, 12)  # more than ten layers, so that "10" sorts before "2"
T, L, K = REAL.shape
BY_LAYER = REAL.transpose(1, 0, 2)
CELLS = [(t, la, REAL[t, la].tolist()) for t in range(T) for la in range(L)]
WEIGHTS = [0.4, 0.28, 0.2, 0.12]


def lines(values):
    return "\n".join(map(json.dumps, values)) + "\n"


def keyed(array, form="{}"):
    return dict(sorted((form.format(index), item) for index, item in enumerate(np.asarray(array).tolist())))


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def text(rows, mark=","):
    return "\n".join(mark.join(map(str, row)) for row in rows)


DIRECT = {
    "token-major": REAL.tolist(),
    "layer-major": BY_LAYER.tolist(),
    "layers as keys": keyed(BY_LAYER),
    "tokens as keys": keyed(REAL),
    "keys in keys": {f"layer_{la}": keyed(BY_LAYER[la], "token_{}") for la in range(L)},
    "bare keys in keys": {str(t): keyed(REAL[t]) for t in range(T)},
    "modules": keyed(BY_LAYER[:, None], "model.layers.{}.mlp.gate"),
    "a line a token": lines(REAL.tolist()),
    "pairs": lines([[la + 1, e] for la in range(L) for e in token[la]] for token in REAL.tolist()),
    "metadata first": lines([{"meta": {"layers": L}}, *({"step": t, "routed": keyed(REAL[t])} for t in range(T))]),
    "summary last": lines([*({"pos": t, "layer": la, "experts": e} for t, la, e in CELLS), {"seconds": 3.5}]),
    "a comment first": "// run 3\n" + lines({"": 1, "step": t, "routed": keyed(REAL[t])} for t in range(T)),
    "indented records": "".join(json.dumps({"pos": t, "layer": la, "ids": e}, indent=2) for t, la, e in CELLS),
    "layers, then tokens": {
        "prompt": "Hi",
        "input_ids": list(range(T)),
        "layers": [
            {"layer": la, "data": [{"token": "a", "topk": e} for e in BY_LAYER[la].tolist()]} for la in range(L)
        ],
    },
    "tokens, then layers": {
        "tokens": [
            {
                "token_id": t * 7919 % 13,
                "layers": [{"layer_idx": la, "experts": REAL[t, la].tolist()} for la in range(L)],
            }
            for t in range(T)
        ]
    },
    "a line a layer": lines({"layer": la, "experts": BY_LAYER[la].tolist()} for la in range(L)),
    "records inside": {"n": 1, "records": [{"step": t, "layer": la, "expert": x} for t, la, e in CELLS for x in e]},
    "objects for slots": [[[{"expert": x, "weight": 0.1} for x in e] for e in token] for token in REAL.tolist()],
    "objects of an id alone": [[[{"expert": x} for x in e] for e in token] for token in REAL.tolist()],
    "ids with weights": [[[[x, 0.1] for x in e] for e in token] for token in REAL.tolist()],
    "weights by id": [[{str(x): 0.1 for x in e} for e in token] for token in REAL.tolist()],
    "beside predictions": {"predicted_experts": keyed(BY_LAYER[::-1]), "selected_experts": keyed(BY_LAYER)},
    "logged three times": {"log": [{"layer": la, "experts": e} for _, la, e in CELLS for _ in range(3)]},
    "objects of an id and a weight": [[[{"id": x, "p": 0.1} for x in e] for e in token] for token in REAL.tolist()],
    "names with two numbers": {"log": [{"layer": f"stage0.layers.{la}.mlp", "experts": e} for _, la, e in CELLS]},
    "ids as text": {"log": [{"layer": la, "experts": list(map(str, e))} for _, la, e in CELLS]},
    "keys of two counters": {f"token{t}.layer{la}": e for t, la, e in CELLS},
    "a list a column": dict(zip(("token", "layer", "experts"), zip(*CELLS, strict=True), strict=True)),
    "a count named experts": lines([{"experts": 32}, *({"pos": t, "layer": la, "experts": e} for t, la, e in CELLS)]),
    "a list that spills": text([("step", "layer", "expert_ids"), *((t, la, *e) for t, la, e in CELLS)]),
    "layers end to end": text(REAL.reshape(T, -1), " "),
    "tokens by expert": {
        f"layer_{la}": {f"expert_{e}": np.nonzero(BY_LAYER[la] == e)[0].tolist() for e in range(32)} for la in range(L)
    },
    "numpy's integers": text([("pos", "layer", "ids"), *((t, la, list(REAL[t, la])) for t, la, _ in CELLS)], ";"),
    "arrays by layer": npz(**keyed(BY_LAYER, "layer_{}")),
    "arrays among others": npz(ids=REAL, weights=REAL / 100, text=np.arange(T)),
}
MENDED = {
    "tuples": {"events": [[la, e] for _, la, e in CELLS]},
    "triples": lines([t, la, e] for t, la, e in CELLS),
    "flat rows": [[t, la, *e] for t, la, e in CELLS],
    "unknown names": lines({"a": la, "b": t, "c": e} for t, la, e in CELLS),
    "unknown columns": text([("n", "depth", "first", "second", "third", "last"), *((t, la, *e) for t, la, e in CELLS)]),
    "a title above": text(
        [("Run", "", ""), ("n", "depth", "x"), *((t, la, f"{x}.0") for t, la, e in CELLS for x in e)]
    ),
    "no header": text(((t, la, *e) for t, la, e in CELLS), " "),
    "no header, an id a row": text((la, x) for _, la, e in CELLS for x in e),
    "two parts": {"experts_a": REAL.tolist(), "experts_b": REAL[::-1].tolist()},
    "two fields": {"log": [{"layer": la, "ours": e, "theirs": e[::-1]} for _, la, e in CELLS]},
    "a transposed array": npy(BY_LAYER),
    "stacked by a hook": npy(BY_LAYER[:, None]),
    "a log": "loading\n" + "".join(f"[MoE] layer {la}, token {t} -> experts {e}\n" for t, la, e in CELLS),
    "a log with times": "".join(
        f"[2026-01-04 10:00:{t:02},{la}] layer {la}: tensor({e}, device='cuda:0')\n" for t, la, e in CELLS
    ),
    "a log with other lines": "12 of 12 loaded\n" + "".join(f"topk-{la}: {text([e], ' ')}\n" for _, la, e in CELLS),
    "tensors": lines({"name": f"ffn_moe_topk-{la}", "shape": [K, 1], "data": e} for _, la, e in CELLS),
    "pairs, logged three times": {"trace": [[la, x] for _, la, e in CELLS for x in e * 3]},
    "tokens numbered in each pass": text(
        [("step", "token_idx", "layer", "ids"), *((t, 0, la, text([e], " ")) for t, la, e in CELLS)]
    ),
    "misleading names": {"layer_choices": REAL.tolist()},
}


@pytest.mark.parametrize("layout", DIRECT)
def test_a_usual_layout_needs_no_option(run, layout):
    outcome = run(DIRECT[layout])
    assert outcome.code == 0, outcome.err
    assert np.sort(outcome.trace.ids).tolist() == np.sort(REAL).tolist()
    assert outcome.trace.bounds.tolist() == [0, T]


@pytest.mark.parametrize("layout", MENDED)
def test_any_other_layout_imports_by_the_first_command_printed(run, cli, layout):
    holds(followed(run(MENDED[layout]), cli), (0, T), ids=REAL)


def test_a_refusal_shows_the_structure_and_none_of_the_text(run):
    err = run({"prompt": "my secret", "logits": [[0.5, 0.25]] * 3}).err
    assert '{"prompt": text, "logits": [3 × [2 × number]]}' in err
    assert "secret" not in err and "not valid" not in err


def test_levels_that_nothing_tells_apart_are_refused_with_both_commands(run, cli):
    ids = np.argsort(np.random.default_rng(0).random((5, 9, 16)))[..., :2]
    refused = run(ids.tolist())
    holds(followed(refused, cli), (0, 9), ids=ids.transpose(1, 0, 2))
    holds(followed(refused, cli, 1), (0, 5), ids=ids)
    holds(run({"num_layers": 9, "x": ids.tolist()}), (0, 5), ids=ids)


def test_select_and_experts(run):
    dump = {"runs": [{"ok": ok, "x": keyed(ids)} for ok, ids in ((False, BY_LAYER[::-1]), (True, BY_LAYER))]}
    holds(outcome := run(dump, "--select", "runs[?ok].x | [0].*", "--experts", "40"), (0, T), ids=REAL)
    assert (outcome.trace.experts, outcome.trace.experts_known) == (40, True)


@pytest.mark.parametrize(
    "options", [("--select", "a["), ("--select", "nothing"), ("--axes", "token"), ("--experts", "3")]
)
def test_a_wrong_option_is_mended(run, cli, options):
    holds(followed(run({"routing": REAL.tolist()}, *options), cli), (0, T), ids=REAL)


def test_requests_phases_weights_and_the_count_of_experts_are_kept(run):
    def phase(ids):
        return [{"experts": token, "probs": [WEIGHTS] * L} for token in ids.tolist()]

    chats = [{"decode": phase(ids[3:]), "prefill": phase(ids[:3])} for ids in (REAL[:10], REAL[10:])]
    holds(outcome := run({"config": {"num_experts": 64}, "chats": chats}), (0, 10, T), [3, 3], REAL)
    assert (outcome.trace.experts, outcome.trace.weights[5, 7].tolist()) == (64, [102, 71, 51, 31])


def test_named_requests_are_offered_together(run, cli):
    holds(followed(run({"code": keyed(BY_LAYER[:, :14]), "maths": keyed(BY_LAYER[:, 14:])}), cli), (0, 14, T), ids=REAL)


@pytest.mark.parametrize("word", ["Prefill", "context", "pp"])
def test_a_phase_has_the_same_words_in_a_table_and_in_nested_records(run, word):
    records = [{"pos": t, "phase": word if t < 5 else "decode", "layer": la, "ids": e} for t, la, e in CELLS]
    for dump in (lines(records), {"records": records}):
        holds(run(dump), (0, T), [5], REAL)


def test_steps_that_start_again_begin_a_request(run):
    holds(run(lines({"step": t % 14, "routed": keyed(REAL[t])} for t in range(T))), (0, 14, T), ids=REAL)


def test_passes_of_a_hook_give_prompts_and_requests(run):
    passes = np.split(REAL, [5, *range(6, 13), *range(16, T)])
    hooked = lines({"layer": la, "experts": each[:, la].tolist()} for each in passes for la in range(L))
    holds(run(hooked), (0, 12, T), [5, 4], REAL)
    flat = lines({"layer": la, "ids": each[:, la].ravel().tolist()} for each in passes for la in range(L))
    holds(run(flat), (0, 12, T), [5, 4], REAL)
    holds(run({"steps": [keyed(each.transpose(1, 0, 2)) for each in passes]}), (0, 12, T), [5, 4], REAL)


def test_a_prompt_and_its_answer_may_be_nested_differently(run):
    holds(run({"prefill": keyed(BY_LAYER[:, :5]), "decode": [keyed(token) for token in REAL[5:]]}), (0, T), [5], REAL)


def test_requests_of_different_lengths_are_not_taken_for_layers(run):
    holds(run([BY_LAYER[:, :10].tolist(), BY_LAYER[:, 10:].tolist()]), (0, 10, T), ids=REAL)


@pytest.mark.parametrize("shape", [(1100, 3), (10, 24)])
def test_a_long_or_short_array_with_its_layers_first_is_mended(run, cli, shape):
    ids = routing(*shape)
    holds(followed(run(ids.transpose(1, 0, 2)), cli), (0, len(ids)), ids=ids)


def test_a_texts_ids_are_not_taken_for_routing(run):
    err = run({"router_logits": [[0.5, 0.25]] * 3, "input_ids": [5, 1, 9]}).err
    assert "Record the ids" in err and "moesim trace import" not in err


def test_nested_counts_are_a_load_table(run, cli):
    counts = [np.bincount(layer.ravel(), minlength=32).tolist() for layer in BY_LAYER]
    assert followed(run({"k": K, "per_layer_counts": counts}), cli).code == 0
    assert json.loads(Path("out-loads.json").read_text()) == {"logical_count": counts}


def test_a_caches_log_loses_its_unions_and_keeps_the_order_of_its_layers(run):
    names = sorted(range(L), key=str)
    log = [{"layer": names.index(la), "experts": e} for _, la, e in CELLS]
    union = [{"layer": names.index(la), "experts": list(range(20 + la))} for la in range(L)]
    holds(run({"log": union + log[: 10 * L] + union + log[10 * L :]}), (0, 10, T), ids=REAL)


def test_top_1_without_lists(run):
    holds(run({"x": REAL[..., 0].tolist()}, "--axes", "token,layer"), (0, T), ids=REAL[..., :1])


def test_other_containers(run):
    holds(run(gzip.compress(json.dumps(keyed(BY_LAYER)).encode()), name="dump.json.gz"), (0, T), ids=REAL)
    holds(run(safetensors.numpy.save({"experts": REAL.copy()}), name="dump.safetensors"), (0, T), ids=REAL)
    assert "already a trace" in run(Path("out").read_bytes()).err
    torch = pytest.importorskip("torch")
    torch.save({la: torch.tensor(BY_LAYER[la]) for la in range(L)}, file := io.BytesIO())
    holds(run(file.getvalue(), name="dump.bin"), (0, T), ids=REAL)


def test_an_exported_table_imports_as_the_trace_that_it_was(run, cli):
    pytest.importorskip("pyarrow")
    records = [
        {"request": t // 12, "phase": int(t % 12 > 2), "pos": t % 12, "layer": la, "ids": e, "weights": WEIGHTS}
        for t, la, e in CELLS
    ]
    run(lines(records))
    cli("trace", "export", "out", "-o", "out.parquet")
    holds(outcome := run(Path("out.parquet").read_bytes(), name="dump.parquet"), (0, 12, T), [3, 3], REAL)
    assert outcome.trace.weights[5, 7].tolist() == [102, 71, 51, 31]


def test_a_small_parquet_file_of_too_many_rows_is_refused_unread(run):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"expert": np.zeros(2**22 + 1, np.int8)}), file := io.BytesIO())
    assert "4,194,304 lists" in run(file.getvalue(), name="dump.parquet").err


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (IDS.tobytes(), "dump", "binary"),
        (pickle.dumps(IDS.tolist()), "dump.pkl", "pickle"),
        (gzip.compress(b"{}"), "dump", "gzipped"),
        (b"PK\3\4", "dump.xlsx", "workbook"),
        (json.dumps(IDS.tolist()).encode("utf-16"), "dump", "UTF-8"),
    ],
    ids=range(5),
)
def test_a_binary_file_is_called_what_it_is(run, content, name, cause):
    err = run(content, name=name).err
    assert cause in err and "CSV" not in err


@pytest.mark.parametrize("value", [{}, [], [[]], 3, "a", None, [1, 2], {"a": {"b": None}}, [{"a": 1}, 2], [[1], "a"]])
def test_valid_json_is_never_called_invalid(run, value):
    outcome = run(json.dumps(value, indent=1))
    assert outcome.code == 2 and "valid" not in outcome.err


@pytest.mark.parametrize("layout", ["pairs", "layers, then tokens", "records inside", "keys in keys", "triples"])
def test_a_mutated_nested_dump_ends_in_a_message_or_a_trace(run, layout):
    dump, rng = (DIRECT | MENDED)[layout], np.random.default_rng(0)
    dump = dump if isinstance(dump, str) else json.dumps(dump)
    digits = [at for at, letter in enumerate(dump[:600]) if letter.isdigit()]
    for junk in ("null", "[]", "{}", '"a"', "-7", "1e99", "9" * 30, "true"):
        at = rng.choice(digits)
        outcome = run(dump[:at] + junk + dump[at + 1 :])
        assert outcome.code == 0 or outcome.err.startswith("error: dump")


def test_real_dumps_hold_what_they_are_known_to(run, shared_data):
    for row in csv.DictReader((shared_data / "dumps" / "expected.csv").read_text().splitlines()):
        ids = run((shared_data / "dumps" / row.pop("file")).read_bytes()).trace.ids
        assert [*ids.shape, ids.sum()] == list(map(int, row.values()))
