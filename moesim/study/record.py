"""One finished run, and its file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from moesim.engine.metrics.timeline import Span
from moesim.errors import InputError
from moesim.files import atomic

FORMAT_VERSION = 1
_KEY = "moesim.run"


@dataclass(frozen=True)
class Record:
    row: dict[str, Any]  # of results.csv
    scenario: dict[str, Any]  # this run's, spelled out, with its one policy
    provenance: dict[str, Any] = field(default_factory=dict)  # of the trace, and its `sha256`
    notes: list[str] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # see `Outcome`; empty if it could not run
    timeline: list[Span] | None = None

    @property
    def ok(self) -> bool:
        return self.row["status"] == "ok"

    def save(self, path: Path) -> None:
        about = {name: value for name, value in vars(self).items() if name != "arrays"}
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        with atomic(path) as scratch:
            scratch.write_bytes(save(arrays, {_KEY: json.dumps(about | {"format_version": FORMAT_VERSION})}))

    @classmethod
    def load(cls, path: Path) -> "Record":
        try:
            with safe_open(path, "numpy") as file:
                about = json.loads(file.metadata()[_KEY])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if about.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer moesim. Upgrade to read it.")
            spans = about.pop("timeline")
            if "t_router_s" in about["row"]:
                about["row"].setdefault("t_offload_s", 0.0)  # 0.1.0 counted it as router time
                about["row"].setdefault("t_policy_s", 0.0)
            return cls(**about, arrays=arrays, timeline=spans and [Span(*span) for span in spans])
        except (SafetensorError, FileNotFoundError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is missing or damaged. Run the scenario again.") from error
