"""llama.cpp's and Megatron's own files, built as their source writes them."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from dumping import followed, holds, routing

from moesim.trace.loads import counts_of, first_document, routed

REAL = routing(24, 3)
PASSES = np.split(REAL, [5, *range(6, 13), *range(16, 24)])  # two prompts, each with its decode steps


def cache_trace(passes):
    data = struct.pack("<4s3I", b"MCT1", 4, 4, 1) + struct.pack(
        "<6I2d3QI2Q", 0, 32, 3, 1, 2, 3, 1, 1, 0, 0, 0, 2, 60, 40
    )
    for ids in passes:
        for layer, block in enumerate(ids.transpose(1, 0, 2), 1):
            data += np.array([layer, block.shape[1], block.size, *block.ravel()], "<i4").tobytes()
    return data


def test_a_cache_trace_gives_requests_and_sizes_without_its_warm_up(run):
    holds(outcome := run(cache_trace([np.tile(np.arange(32), (2, 3, 1)), *PASSES])), (0, 12, 24), [5, 4], REAL)
    assert (outcome.trace.experts, outcome.trace.provenance.config["expert_size"]) == (32, ["100 B"] * 3)


def test_a_cache_trace_that_was_cut_short_loses_only_its_last_pass(run):
    holds(outcome := run(cache_trace(PASSES)[:-6]), (0, 12, 23), [5, 4], REAL[:-1])
    assert "Dropped 1 passes" in outcome.out


@pytest.mark.parametrize("data", [cache_trace([])[:30], cache_trace(PASSES[:1]) + b"\xff" * 40], ids=["header", "body"])
def test_a_damaged_cache_trace_is_called_so(run, data):
    assert "damaged at byte" in run(data).err


def imatrix(counts):
    writer = gguf.GGUFWriter("imatrix.gguf", "llama")
    writer.add_type("imatrix")
    for layer, row in enumerate(counts, 1):
        writer.add_tensor(f"blk.{layer}.attn_q.weight.counts", np.ones((1, 1), np.float32))
        writer.add_tensor(f"blk.{layer}.ffn_down_exps.weight.counts", np.array(row, np.float32)[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path("imatrix.gguf").read_bytes()


def test_an_imatrix_is_a_load_table(run, cli):
    counts = [[5, 0, 2, 1], [1, 2, 3, 2]]
    assert followed(run(imatrix(counts)), cli).code == 0
    for name in ("out-loads.json", "imatrix.gguf"):
        assert routed(counts_of(first_document(Path(name)))).tolist() == counts


def test_an_imatrix_without_real_counts_is_refused(run):
    assert "converted from the legacy" in run(imatrix([[8] * 4] * 2)).err
    assert "legacy format" in run(struct.pack("<2i", 9, 19) + b"blk.0.attn_q.weight" + bytes(16)).err


def megatron(passes, layers=range(3), **fields):
    records = (
        {"step": step, "block": "decoder", "layer": layer, "rank": 0, "num_tokens": len(ids)}
        | {"top_indices": ids[:, layer].tolist(), **fields}
        for step, ids in enumerate(passes)
        for layer in layers
    )
    return "".join(f"{json.dumps(record)}\n" for record in records)


def test_megatrons_trace_loses_its_draft_layers(run):
    holds(outcome := run(megatron(PASSES) + megatron(PASSES, [0], block="mtp")), (0, 12, 24), [5, 4], REAL)
    assert "multi-token prediction" in outcome.out


def test_the_files_of_pipeline_stages_may_be_put_end_to_end(run):
    holds(run(megatron(PASSES, [0, 1]) + megatron(PASSES, [2], rank=1)), (0, 12, 24), [5, 4], REAL)


def test_a_batch_of_decode_tokens_has_a_request_in_each_row(run):
    requests = routing(120, 3).reshape(3, 40, 3, -1)
    holds(run(megatron(requests.transpose(1, 0, 2, 3))), (0, 40, 80, 120), ids=np.concatenate(requests))


def test_a_training_step_is_a_sequence_and_is_not_counted_again_when_recomputed(run):
    holds(run(megatron([REAL[:12], REAL[12:]]) * 2), (0, 12, 24), ids=REAL)
