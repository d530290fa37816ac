"""Whole servers and split fleets at a fixed concurrency."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date as Date
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from moesim.accuracy.validation.base import Constant, Predictor, Row, bits_of
from moesim.accuracy.validation.short_run import ROUNDS, Steady, opening_ttft, steady
from moesim.errors import InputError
from moesim.system.costs import Engine
from moesim.system.deployment import Dispatch, Parallel, Pool, Speculation, Workload
from moesim.system.hardware import Gpu, Hardware
from moesim.system.ledger import if_resident
from moesim.system.model import Model, changed, model_fields
from moesim.system.servers import sites_of
from moesim.system.spec import Count, Fraction, Whole
from moesim.system.system import System

_CURRENT = Date(2026, 6, 1)  # the engines' presets are those of this day
_OLDEST = 1.0  # years; no row says how ageing goes on past this
_PAGED_SHARE = 0.55  # of its output, that a paged request holds on average, with room to grow
_ENGINE_FIELDS = ("step", "kernels", "eager", "read_speed", "math_speed", "attention_speed", "ring")
_SERVER = ("model", "weights", "kv_cache", "gpu", "gpus", "engine", "attention_parallel", "experts_parallel")
_NO_SPECULATION = r"none|no|off|false|disabled|null|nan|n/?a|[\W0]*"  # any other text names a method
_LONGEST = 2**20  # tokens
AttentionWay = Literal["tensor", "data"]
ExpertsWay = Literal["tensor", "expert"]


class Server(Row):
    """What a row leaves out is as the launch scripts of SemiAnalysisAI/InferenceX usually have it."""

    model: str
    weights: str = Field("", description="The format that was served, if it is not the model's own")
    kv_cache: str = Field("", description="Likewise")
    gpu: str
    gpus: Count = Field(description="In each server that decodes")
    servers: Count = 1
    engine: str
    date: Date | None = Field(None, description="Of the run, which stands for that of the engine's release")
    attention_parallel: AttentionWay = "tensor"
    experts_parallel: ExpertsWay = "tensor"
    dispatch: Dispatch | None = None
    speculation: str = "none"
    drafts: Count | None = Field(None, le=64)
    accepted: float | None = Field(None, ge=1)
    prefill_servers: Whole = 0
    prefill_gpus: Whole = 0
    prefill_attention_parallel: AttentionWay = "tensor"
    prefill_experts_parallel: ExpertsWay = "tensor"
    prompt_tokens: Count = Field(le=_LONGEST)
    output_tokens: Count = Field(ge=2, le=_LONGEST)
    shortest: Fraction = Field(1.0, description="Lengths are uniform from this share of the stated ones")
    concurrency: Count = Field(le=2**16)
    max_batch: Count | None = None
    max_batch_tokens: Count | None = Field(None, le=2**17)
    poll: Count | None = None
    average: Literal["mean", "median"] | None = Field(None, description="Of TTFT")

    @field_validator("date", mode="before")
    @classmethod
    def _without_time(cls, day: Any) -> Any:
        if not (found := re.match(r"(\d{4})[-/]?(\d\d)[-/]?(\d\d)(?!\d)", str(day))):
            raise InputError(f"'{day}' is not a date with its year first. Write it as 2026-03-01, or leave it out.")
        return "-".join(found.groups())

    @property
    def is_split(self) -> bool:
        return bool(self.prefill_servers or self.prefill_gpus)

    @property
    def all_gpus(self) -> int:
        return self.servers * self.gpus + self.is_split * (self.prefill_servers or 1) * (self.prefill_gpus or self.gpus)

    @property
    def wants_median(self) -> bool:
        """Tables of fleets give medians, and those of single servers means."""
        return self.average == "median" if self.average else "servers" in self.model_fields_set


class Servers(Predictor):
    title = "Servers' and fleets' TPOT"
    row = Server
    unit = "server"
    held_together = _SERVER
    shown_by = ("model", "weights", "gpu", "engine")
    is_slow = True
    also = ("ttft_ms", "tokens_per_gpu_s")

    def seconds(self, row: Server) -> float:
        return self._steady(row).tpot

    def predictions(self, row: Server, also: Sequence[str]) -> dict[str, float]:
        run = self._steady(row)
        predicted = {"predicted_ms": 1e3 * run.tpot, "predicted_tokens_per_gpu_s": run.tokens_per_s / row.all_gpus}
        return predicted | ({"predicted_ttft_ms": 1e3 * self._ttft(row)} if "ttft_ms" in also else {})

    def _ttft(self, row: Server) -> float:
        """A mean counts the opening round, whose requests all arrive together."""
        ttfts = self._steady(row).ttfts
        if row.wants_median:
            return float(np.median(ttfts))
        later = float(ttfts.mean())
        return later + (max(opening_ttft(*self.deployment(row)), later) - later) / ROUNDS

    def constants(self, row: Server) -> list[Constant]:
        system = self.deployment(row)[0]
        engine = system.engine
        unpacks = system.model.integer_weights or not engine.fp4
        narrow = system.hardware.gpu[0].narrow_fields(system.model.bits_of_experts, unpacks)
        return [
            *(Constant("engines", engine.name, field) for field in _ENGINE_FIELDS),
            *(Constant("gpus", row.gpu, field) for field in narrow),
        ]

    def stand_in(self, row: Server) -> Server:
        """No more requests than keep each GPU busy; and no longer an output than makes prompts rare."""
        output = min(row.output_tokens, max(row.prompt_tokens, 1024))
        return row.model_copy(update={"concurrency": min(row.concurrency, 32 * row.gpus), "output_tokens": output})

    def _steady(self, row: Server) -> Steady:
        return self.once(row, lambda: steady(*self.deployment(row)))

    def deployment(self, row: Server) -> tuple[System, Workload]:
        """What ran, and its load."""
        hardware = self.once((row.gpu, row.all_gpus), lambda: Hardware.of(row.gpu, row.all_gpus, self.presets))
        gpu, engine = hardware.gpu[0], Engine.model_validate(row.engine, context=self.presets)
        engine = engine.model_copy(update=_settings(row, engine, gpu))
        model = _model(row.model, row.folder, row.weights, row.kv_cache or _usual_cache(row, engine, gpu))
        pools = [_pool(row, model, engine, role) for role in (("prefill", "decode") if row.is_split else ("both",))]
        system = System(model, hardware, engine=engine, pools=tuple(pools), speculation=_speculation(row, engine))
        stated = row.model_dump(include={"max_batch", "max_batch_tokens"}, exclude_none=True)
        prompt, output = (
            {"min": max(int(row.shortest * length), least), "max": length}
            for length, least in ((row.prompt_tokens, 1), (row.output_tokens, 2))
        )
        load = {"concurrency": row.concurrency, "prompt_tokens": prompt, "output_tokens": output}
        workload = Workload.model_validate(engine.limits_on(gpu) | stated | load)
        return _within_memory(row, system, workload), workload


def _settings(row: Server, engine: Engine, gpu: Gpu) -> dict[str, Any]:
    """SGLang's recipes for Blackwell have a server that does both look for requests seldom."""
    seldom = engine.name == "sglang" and gpu.stack.name == "blackwell" and not row.is_split
    poll = row.poll or ((30 if row.concurrency >= 16 else 10) if seldom else engine.poll)
    return {"poll": poll} | ({"age": np.clip((_CURRENT - row.date).days / 365, 0, _OLDEST)} if row.date else {})


def _usual_cache(row: Server, engine: Engine, gpu: Gpu) -> str:
    is_narrow = _model(row.model, row.folder, row.weights, "").bits_of_experts < 9
    return "fp8" if is_narrow and (gpu.stack.name in ("blackwell", "cdna4") or engine.name == "trtllm") else ""


def _pool(row: Server, model: Model, engine: Engine, role: Any) -> Pool:
    count, gpus, attention, experts = row.servers, row.gpus, row.attention_parallel, row.experts_parallel
    if role == "prefill":
        count, gpus = row.prefill_servers or 1, row.prefill_gpus or row.gpus
        attention, experts = row.prefill_attention_parallel, row.prefill_experts_parallel
    wide = "deepep" if engine.dispatch == "all-gather" else engine.dispatch
    parallel = Parallel(
        attention=gpus if attention == "tensor" else 1,
        experts=gpus if experts == "tensor" else 1,
        dispatch=row.dispatch or ("all-gather" if experts == "tensor" else wide),
        fp8_dispatch=experts == "expert" and model.bits_of_experts < 9,
    )
    return Pool(role=role, count=count, gpus=gpus, parallel=parallel.for_role(role))


def _speculation(row: Server, engine: Engine) -> Speculation | None:
    """Servers with data-parallel attention run large batches, and so draft the least."""
    if re.fullmatch(_NO_SPECULATION, row.speculation) and not row.drafts:
        return None
    usual = 1 if row.attention_parallel == "data" else 3 if engine.name == "trtllm" else 2
    drafts = row.drafts or max(usual, int(np.ceil(row.accepted or 1)) - 1)
    return Speculation(drafts=drafts, accepted=row.accepted or engine.accepted(drafts))


def _within_memory(row: Server, system: System, workload: Workload) -> System:
    """Each server runs as many requests as its KV cache has room for, on average."""
    pools, mean = [], (1 + row.shortest) / 2
    for site in {site.pool_number: site for site in sites_of(system)}.values():
        server, output = site.stages[0].system, row.output_tokens * (site.pool.role != "prefill")
        if not (ledger := if_resident(server, float(server.kv_bytes(row.prompt_tokens + output)))):
            raise InputError(
                f"{row.model} and one request do not fit in {server.gpus} × {row.gpu}, and the row does not say what "
                "is offloaded. Check `gpus`, or give the format that was served as `weights`."
            )
        held = server.kv_bytes(mean * (row.prompt_tokens + output * (_PAGED_SHARE if system.engine.paged else 1)))
        room = int(ledger.kv.min() // max(float(held), 1))
        pools.append(site.pool.model_copy(update={"max_batch": min(room, workload.max_batch)}))
    return replace(system, pools=tuple(pools))


@lru_cache(maxsize=64)
def _model(name: str, folder: Path, weights: str, kv_cache: str) -> Model:
    """A format of 8 bits or more is that of every layer's matrices. A narrower one is the routed experts' alone."""
    model = Model.model_validate(model_fields(name, folder if (folder / name).exists() else Path()))
    changes: dict[str, float] = {"integer_weights": "fp4" not in weights} if weights else {}
    changes |= {"kv_bits": bits_of(kv_cache)} if kv_cache else {}
    if weights and abs((bits := bits_of(weights)) - model.bits_of_experts) > 0.1:
        changes["expert_bits"] = bits
        if bits >= 8:
            changes |= {"bits": bits, "embedding_bits": 16, "head_bits": 16}
    return Model.model_validate(changed(model.config, changes))
