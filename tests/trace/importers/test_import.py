import io
import json
from pathlib import Path

import numpy as np
import pytest
from dumping import EXPERTS, IDS, LAYERS, TOKENS, WITH_DENSE, K, followed, holds, sglang, vllm

from moesim import tables

SLOTS = np.array([[7, 6, 5, 4, 3, 2, 1, 0, 3, 5]] * (LAYERS + 1))
PHYSICAL = np.where(IDS == 3, 8, 7 - IDS)
CELLS = [(token, layer) for token in range(TOKENS) for layer in range(LAYERS)]


def saved_loads():
    return json.loads(Path("loads.json").read_text())["logical_count"]


def pt(value):
    pytest.importorskip("torch").save(value, file := io.BytesIO())
    return file.getvalue()


def recording():
    """Two requests share their passes. The first's prompt comes in two chunks, and it ends first."""
    torch = pytest.importorskip("torch")
    padded = np.full((TOKENS, LAYERS + 1, 8), -1, np.int32)
    padded[:, 1:, :K] = PHYSICAL

    def record(mode, *runs):
        tokens = [token for run in runs for token in run]
        return {
            "forward_mode": mode,
            "input_ids": [100 + token for token in tokens],
            "positions": [token if token < 8 else token - 8 for token in tokens],
            "extend_seq_lens": [len(run) for run in runs] if mode == 1 else None,
            "topk_ids_of_layer": torch.tensor(padded[tokens].transpose(1, 0, 2)),
        }

    records = [record(1, range(3)), record(1, range(3, 5), range(8, 12))]
    records += [record(2, [5 + step, 12 + step]) for step in range(3)] + [record(2, [t]) for t in range(15, TOKENS)]
    return pt({"records": records, "last_physical_to_logical_map": torch.tensor(SLOTS)})


def csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def by_cell(cells=CELLS):
    return csv("token,layer,experts", ((t, layer, f'"{IDS[t, layer].tolist()}"') for t, layer in cells))


def by_slot(cells=CELLS):
    rows = ((t, layer, slot, IDS[t, layer, slot]) for t, layer in cells for slot in range(K))
    return csv("token,layer,slot,expert", rows)


def test_a_vllm_response_loses_its_dense_layer_and_keeps_its_phases(run):
    outcome = run(vllm(6, WITH_DENSE))
    holds(outcome, prompts=[6])
    assert "Dropped 1 dense layer" in outcome.out
    assert (outcome.trace.provenance.model, outcome.trace.experts_known) == ("served", False)


def test_each_vllm_choice_and_each_line_is_a_request(run):
    lines = [vllm(4, IDS[:5], IDS[5:12]), {"response": {"body": vllm(2, IDS[12:])}, "error": None}]
    holds(run("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))), (0, 5, 12, 20), [4, 4, 2])


def test_an_older_vllm_response_gives_the_prompt_apart(run):
    response = {"prompt_routed_experts": IDS[:6].tolist(), "choices": [{"routed_experts": IDS[6:].tolist()}]}
    holds(run(response), prompts=[6])


def test_rows_that_disagree_with_the_usage_are_refused_unless_the_prompt_was_cut(run):
    response = vllm(6, IDS) | {"usage": {"prompt_tokens": 9, "completion_tokens": 15}}
    assert "should give 23 rows, but there are 20" in run(response).err
    holds(run(response, "--partial-prompts"), prompts=[6])


def test_an_sglang_response_needs_the_model(run):
    batch = [sglang(3, WITH_DENSE[:8]), sglang(5, WITH_DENSE[8:])]
    assert "Add --model" in run(batch).err
    assert "Check that --model" in run(batch, "--model", "mixtral-8x7b").err
    holds(run(batch, "--model", "config.json"), (0, 8, 20), [3, 5])


def test_a_per_token_recording_gives_logical_ids_by_request(run):
    outcome = run(recording(), name="dump.pt")
    holds(outcome, (0, 8, 20), [5, 4])
    assert outcome.trace.token_ids.tolist() == list(range(100, 120))


def test_a_stat_recording_gives_its_loads_summed_over_steps(run, cli):
    counts = np.zeros((4, LAYERS + 1, EXPERTS), np.int32)
    counts[:2, 1:] = np.arange(EXPERTS)
    dump = pt({"logical_count": pytest.importorskip("torch").tensor(counts), "rank": 0})
    assert "load table, with no tokens" in run(dump, name="dump.pt").err
    assert cli("trace", "import", "dump.pt", "-o", "loads.json").code == 0
    assert saved_loads() == [list(range(0, 16, 2))] * LAYERS
    trace = run(dump, "--model", "config.json", name="dump.pt").trace
    assert trace.provenance.synthetic and trace.ids.shape[1:] == (LAYERS, K)


def test_a_pt_file_with_more_than_tensors_is_refused(run):
    assert "more than tensors" in run(pt({"logical_count": io.StringIO}), name="dump.pt").err


def test_an_id_past_the_experts_is_refused_with_its_place(run):
    ids = np.tile([1, 2], (9, 3, 1))
    ids[4, 2, 1] = 8
    assert "ids reach 8 at request 0, token 4, layer 2" in run(ids, "--experts", 8).err


def test_physical_ids_are_caught_and_a_placement_file_maps_them(run, tmp_path):
    physical = np.concatenate([WITH_DENSE[:, :1], PHYSICAL], axis=1)
    assert "physical ids" in run(physical, "--model", "config.json").err
    assert "this is a placement" in run({"physical_to_logical_map": SLOTS.tolist()}, name="map.json").err
    holds(run(physical, "--model", "config.json", "--expert-map", "map.json"))


TABLES = {
    "lists": by_cell(),
    "slots": by_slot(),
    "layer-major": by_slot(sorted(CELLS, key=lambda cell: cell[::-1])),
    "shuffled": by_cell([CELLS[i] for i in np.random.default_rng(0).permutation(len(CELLS))]),
    "no slot column": csv("pos,layer,expert_id", ((t, la, e) for t, la in CELLS for e in IDS[t, la])),
    "no token column": csv("layer,e1,e2", ((la + 1, *IDS[t, la]) for t, la in CELLS)),
    "vocabulary": csv("token,layer,top1,top2", ((t * 7919 % 5003, la, *IDS[t, la]) for t, la in CELLS)),
    "text": csv("token,layer,experts", ((f"w{t % 3}", la, "|".join(map(str, IDS[t, la]))) for t, la in CELLS)),
    "module names": csv("step,layer,e0,e1", ((t + 1, f"model.layers.{la + 1}.mlp", *IDS[t, la]) for t, la in CELLS)),
    "wide": csv(",".join(f"layer{la}_expert{s}" for la in range(LAYERS) for s in range(K)), IDS.reshape(TOKENS, -1)),
    "a list a layer": csv("L0,L1,L2", ([" ".join(map(str, cell)) for cell in token] for token in IDS)),
    "saved by a spreadsheet": "\ufeffRouting;;\r\n# by me\r\n"
    + by_slot().upper().replace(",", " ; ").replace("\n", "\r\n;;;\r\n"),
    "jsonl": '{"type": "meta", "top_k": 2}\n'
    + "\n".join(json.dumps({"token_idx": t, "layer": la, "topk_ids": IDS[t, la].tolist()}) for t, la in CELLS),
    "a json list": json.dumps([{"pos": t, "layer": la, "ids": (IDS[t, la] * 1.0).tolist()} for t, la in CELLS]),
    "nested jsonl": "\n".join(json.dumps({"experts": token.tolist()}) for token in IDS),
}


@pytest.mark.parametrize("layout", TABLES)
def test_each_table_layout_round_trips(run, monkeypatch, layout):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 1000)  # so that rows of one token fall in different chunks
    holds(run(TABLES[layout]))


def test_a_table_gives_requests_phases_and_weights_under_any_names(run):
    rows = [
        ("b" if t < 8 else "a", "prefill" if t % 8 < 2 and t < 16 else "decode", t, la, *IDS[t, la], '"[0.6, 0.2]"')
        for t, la in CELLS
    ]
    text = csv("chat,phase,n,depth,e0,e1,weights", rows)
    outcome = run(text, "--column", "request=chat", "--column", "token=N", "--column", "layer=depth")
    holds(outcome, (0, 8, 20), [2, 2])
    assert outcome.trace.weights[0, 0].tolist() == [191, 64]
    assert "Did you mean 'depth'" in run(text, "--column", "layer=depht").err
    assert "--column ROLE=NAME" in run("a,b\n1,2\n").err


def test_token_numbers_that_start_again_begin_a_request(run):
    rows = ((t if t < 8 else t - 8, la, *IDS[t, la]) for t, la in CELLS)
    holds(run(csv("token,layer,e0,e1", rows)), (0, 8, 20))


@pytest.mark.parametrize("numbers", ["position", "unread"])
def test_a_prompt_after_decode_tokens_begins_a_request_and_keeps_its_place(run, numbers):
    rows = ((t, "prefill" if t % 10 < 3 else "decode", la, *IDS[t, la]) for t, la in CELLS)
    holds(run(csv(f"{numbers},phase,layer,e0,e1", rows)), (0, 10, 20), [3, 3])


def test_long_request_ids_stay_apart_beside_an_empty_row(run):
    rows = [(), *((2**60 + t // 8, t, la, *IDS[t, la]) for t, la in CELLS)]
    holds(run(csv("request,token,layer,e0,e1", rows)), (0, 8, 16, 20))


def numbered(numbers):
    return csv("position,layer,e0,e1", ((numbers[t], la, *IDS[t, la]) for t, la in CELLS))


def test_skipped_tokens_and_unread_columns_are_named(run):
    assert "skip in 1 places" in run(numbered([*range(10), *range(30, 40)])).out
    assert "Not read: depth." in run(csv("depth,e0,e1", ((la, *IDS[t, la]) for t, la in CELLS))).out


def test_weights_become_shares_though_a_tokens_slots_come_far_apart(run, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 1000)
    rows = ((t, la, s, IDS[t, la, s], (t + 1, 4e-9)[s] if la else 2e-9 + s * 6e-9) for s in range(K) for t, la in CELLS)
    holds(outcome := run(csv("token,layer,slot,expert,weight", rows)))
    assert outcome.trace.weights.tolist() == [[[51, 204], [255, 0], [255, 0]]] * TOKENS


def test_a_table_of_counts_is_a_load_table_and_not_one_token(run, cli):
    rows = [(step, la + 1, e, e + la) for step in range(2) for la in range(LAYERS) for e in range(EXPERTS - 1)]
    assert "load table, with no tokens" in run(csv("step,layer,expert,Count", rows)).err
    assert cli("trace", "import", "dump", "-o", "loads.json", "--model", "config.json").code == 0
    assert saved_loads() == [[2 * (e + la) for e in range(7)] + [0] for la in range(LAYERS)]
    assert "--column count=NAME" in run(csv("step,layer,expert,n", rows)).err


def test_experts_counted_from_one_are_called_suspicious(run):
    assert "counts experts from 1" in run(np.tile(IDS, (2, 1, 1)) + 1).err


def test_a_recording_is_not_mapped_twice(run, cli, tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"physical_to_logical_map": SLOTS.tolist()}))
    mended = followed(run(recording(), "--expert-map", "map.json", name="dump.pt"), cli)
    assert mended.trace.ids.tolist() == run(recording(), name="dump.pt").trace.ids.tolist()


def changed(place, value, ids=IDS):
    ids = ids.copy()
    ids[place] = value
    return ids


@pytest.mark.parametrize(
    ("dump", "options", "message"),
    [
        (changed((4, 1), 0), [], "token 4, layer 1 is all zeros"),
        (changed((4, 1), 5), [], "token 4, layer 1: [5, 5] names one expert twice"),
        (changed((4, 1), -1), [], "token 4, layer 1 is missing"),
        (0 * IDS, [], "nothing was captured"),
        (changed(np.s_[:, 2], 0), [], "misaligned"),
        (np.roll(WITH_DENSE, -1, axis=1), ["--model", "config.json"], "misaligned"),
        (IDS[:, :2], ["--model", "config.json"], "misaligned"),
        (np.repeat(IDS[:1], 300, axis=0), [], "warm-up"),
        (by_cell(CELLS[:-1]), [], "token 19, layer 2 is missing"),
        (by_cell([*CELLS, (5, 1)]), [], "line 62 gives a token's layer 1 a second time"),
        (by_cell() + '20,0,"[1, x]"\n', [], "line 62: '[1, x]' in 'experts' is not whole numbers"),
        (by_slot() + "20,0,0,1.5\n", [], "line 122: '1.5'"),
        ("token,layer,expert,weight\n0,0,1,0.5\n0,0,2,\n", [], "line 3: 'nan' in 'weight' lacks a weight"),
        ({"choices": [{"routed_experts": None}]}, [], "--enable-return-routed-experts"),
        (json.dumps(vllm(6, IDS))[:-9], [], "not valid JSON"),
        (numbered([*range(5, 15), *range(2, 12)]), [], "line 32: the token numbers start again, but not where"),
        (numbered([0, 0, *range(1, 19)]), [], "line 5 gives a token's layer 0 a second time"),
        (by_slot()[:-9], [], "cut short"),
        ("layer,expert,count\n0,0,703\n0,1,1.403\n", [], "line 3: '1.403' in 'count' is ambiguous"),
        (vllm(6, IDS) | {"prompt_routed_experts": IDS[:6].tolist()}, [], "15 output tokens, but 6 and 20 rows"),
        (csv("layer,expert,count", ((la, 16_383, 1) for la in range(1024))), [], "experts in all"),
    ],
    ids=range(21),
)
def test_a_faulty_capture_is_refused_with_its_cause(run, dump, options, message):
    assert message in run(dump, *options).err


@pytest.mark.parametrize(
    ("dump", "options", "mend"),
    [
        (changed((4, 1), 0), [], "--drop-unfilled"),
        (np.repeat(IDS[:1], 300, axis=0), [], "--keep-repeats"),
        (IDS[:, :2], ["--model", "config.json"], "-o out"),
        (WITH_DENSE, ["--model", "config.json", "--experts", "9"], "--model config.json"),
        ("token,layer,expert,weight\n0,0,1,0.5\n0,0,2,\n", [], "--column weights="),
        (csv("chat,pos,layer,e0,e1", ((c, t, la, *IDS[t, la]) for t, la in CELLS for c in "ab")), [], "request=chat"),
        (csv("layer,e0,e1,count", ((la, *IDS[t, la], 2) for t, la in CELLS)), [], "--column count="),
        (vllm(6, IDS) | {"usage": {"prompt_tokens": 9, "completion_tokens": 15}}, [], "--partial-prompts"),
    ],
    ids=range(8),
)
def test_a_refusal_that_an_option_mends_ends_in_a_command_that_works(run, cli, dump, options, mend):
    refused = run(dump, *options)
    assert refused.err.strip().endswith(mend)
    assert followed(refused, cli).code == 0


def test_unfilled_tokens_can_be_left_out(run):
    holds(run(vllm(6, changed(np.s_[:4], 0)), "--drop-unfilled"), (0, 16), [2], IDS[4:])


def test_warm_up_rows_are_dropped(run):
    dump = np.concatenate([np.repeat(IDS[-1:], 3000, axis=0), IDS])
    holds(outcome := run(dump))
    assert "Dropped 3,000 warm-up tokens" in outcome.out
    assert run(dump, "--keep-repeats").trace.tokens == 3020


def test_only_uniform_routing_is_called_suspicious(run):
    scores = np.random.default_rng(0).gumbel(size=(2000, 4, 16))
    assert "uniform" in run(np.argsort(scores)[..., :2]).err
    assert run(np.argsort(scores + np.linspace(0, 1, 16))[..., -2:]).err == ""


@pytest.mark.parametrize(
    "layout", ["vllm", "sglang", "recording", "arrays", "loads", "slots", "lists", "jsonl", "wide"]
)
def test_a_mutated_dump_ends_in_a_message_or_a_valid_trace(run, layout):
    np.savez_compressed(archive := io.BytesIO(), IDS[:8], IDS[8:])
    makers = {
        "vllm": lambda: json.dumps(vllm(6, WITH_DENSE)).encode(),
        "sglang": lambda: json.dumps(sglang(6, WITH_DENSE)).encode(),
        "recording": recording,
        "arrays": archive.getvalue,
        "loads": lambda: json.dumps({"logical_count": SLOTS[1:, :EXPERTS].tolist()}).encode(),
    }
    data, rng, codes = makers.get(layout, lambda: TABLES[layout].encode())(), np.random.default_rng(0), set()
    for _ in range(20):
        at = rng.integers(len(data))
        junk = [b"", b"-", b"9", b'"', b",", b"\n", b"[", b"null", b"1e99", b"\xff", b"99999999999999999999"]
        mutant = data[:at] + junk[rng.integers(len(junk))] + data[at + rng.choice([0, 1, 1, 9, len(data)]) :]
        outcome = run(mutant, "--model", "config.json", name="dump.pt" if layout == "recording" else "dump")
        assert outcome.code == 0 or outcome.err.startswith("error: dump")
        codes.add(outcome.code)
    assert 2 in codes


def test_the_qwen3_route_file_reads_as_it_stands(run, shared_data):
    trace = run((shared_data / "routing" / "qwen3-30b-a3b.route.csv").read_bytes()).trace
    assert (trace.ids.shape, trace.experts, trace.prompt_tokens.tolist()) == ((156, 48, 6), 128, [28])
    assert trace.ids[0, 0].tolist() == [49, 19, 58, 29, 16, 70]
    assert (trace.ids[:27, -1] == -1).all() and (trace.ids == -1).sum() == 27 * 6
    assert trace.provenance.config["expert_size"][5:7] == ["3059712 B", "2654208 B"]
