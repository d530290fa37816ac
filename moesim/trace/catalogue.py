"""The public traces of `catalogue.yaml`: fetching one by its pinned address and hash, and making it a Trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import yaml
from platformdirs import user_cache_path

from moesim.errors import InputError, suggest
from moesim.trace.importers import Options, read_trace
from moesim.trace.importers.dump import Shape
from moesim.trace.loops import overlap
from moesim.trace.trace import Trace

HOST = "https://raw.githubusercontent.com"
_TIMEOUT = 30  # seconds of silence
_SAME_TEXT = 0.85  # the share of its experts that a text keeps when it is run again: near-ties fall either way


@dataclass(frozen=True)
class File:
    path: str  # in the repository
    sha256: str
    lengths: Sequence[int] = ()  # of its requests, if it does not mark them
    keep: Sequence[int] = ()  # the tokens that come before a loop, for its first requests. The others are whole


@dataclass(frozen=True)
class Entry:
    name: str
    model: str  # a preset
    about: str
    repository: str  # on GitHub
    commit: str
    credit: str
    licence: str
    requests: int
    tokens: int
    files: Sequence[File]
    preamble: int = 0  # tokens that open every request, and alone show where it starts. They are left out
    turns: int = 1  # a conversation is there once for each, whole so far. Only the last is kept
    select: str | None = None  # as for `trace import`

    @property
    def source(self) -> str:
        return f"{self.credit}, in {self.repository} at {self.commit[:7]}, under the {self.licence} licence"

    @property
    def licence_address(self) -> str:
        return f"https://github.com/{self.repository}/blob/{self.commit}/LICENSE"


@cache
def catalogue() -> dict[str, Entry]:
    written = yaml.safe_load(files("moesim.trace").joinpath("catalogue.yaml").read_bytes())
    return {name: Entry(name, **each | {"files": [File(**f) for f in each["files"]]}) for name, each in written.items()}


def find(name: str) -> Entry:
    if name.lower() not in catalogue():
        raise InputError(f"There is no public trace '{name}'. {suggest(name, catalogue())} See `moesim trace list`.")
    return catalogue()[name.lower()]


def get(entry: Entry, model: Shape, host: str = HOST, on_download: Callable[[str], None] = print) -> Trace:
    """`host` serves each file at `/OWNER/REPOSITORY/COMMIT/PATH`. The catalogue's cuts stand in for the importer's."""
    paths = [_fetch(entry, file, host, on_download) for file in entry.files]
    raw = [read_trace(path, Options(model, keep_repeats=True, select=entry.select)) for path in paths]
    spans = [(trace, span) for trace, file in zip(raw, entry.files, strict=True) for span in _spans(trace, entry, file)]
    has_weights = all(trace.weights is not None for trace in raw)
    about = replace(raw[0].provenance, data=f"{entry.name}, from {entry.source}", notes={"import": [entry.about]})
    trace = Trace.from_requests(
        [trace.ids[span] for trace, span in spans],
        model.experts,
        prompt_tokens=np.array([np.count_nonzero(~trace.decode[span]) for trace, span in spans]),
        weights=np.concatenate([np.asarray(trace.weights)[span] for trace, span in spans]) if has_weights else None,
        provenance=about,
    )
    if trace.requests != entry.requests or abs(trace.decode.sum() - entry.tokens) > entry.tokens / 100:
        raise InputError(
            f"{entry.name} was read as {trace.outline}, but should have {entry.tokens:,} decode tokens in "
            f"{entry.requests}. Its files are in {paths[0].parent}: read them with `moesim trace import`."
        )
    return trace


def _fetch(entry: Entry, file: File, host: str, on_download: Callable[[str], None]) -> Path:
    """From the cache, if it has the file with the right hash."""
    import pooch  # these are slow to load
    from requests import RequestException

    address = f"{host.rstrip('/')}/{entry.repository}/{entry.commit}/{file.path}"

    def download(url: str, scratch: str, _: object) -> None:
        on_download(url)
        pooch.HTTPDownloader(timeout=_TIMEOUT)(url, scratch, None)

    pooch.get_logger().setLevel("WARNING")
    folder, name = user_cache_path("moesim") / "traces" / entry.name, Path(file.path).name
    try:
        return Path(pooch.retrieve(address, f"sha256:{file.sha256}", name, folder, downloader=download))
    except RequestException as error:
        answer = error.response
        cause = type(error).__name__ if answer is None else f"{answer.status_code} {answer.reason}"
        raise InputError(f"Cannot get {address} ({cause}). Save it as {folder / name}, or use --mirror.") from error
    except ValueError as error:
        raise InputError(f"{address} is not the pinned file: its SHA-256 differs. It was not kept.") from error


def _spans(trace: Trace, entry: Entry, file: File) -> list[slice]:
    """The tokens to keep of each of a file's requests."""
    bounds = np.cumsum([0, *file.lengths]) if file.lengths else trace.bounds
    if entry.preamble:
        bounds = np.append(_repeats(trace.ids, entry.preamble), trace.tokens)
    whole = list(zip(bounds[:-1] + entry.preamble, bounds[1:], strict=True))[entry.turns - 1 :: entry.turns]
    kept = zip(whole, chain(file.keep, repeat(trace.tokens)), strict=False)
    return [slice(start, min(stop, start + most)) for (start, stop), most in kept if most]


def _repeats(ids: np.ndarray, length: int) -> list[int]:
    """Where the first `length` tokens are, and where they come again."""
    starts = np.flatnonzero(overlap(ids[: len(ids) - length + 1], ids[0]) > _SAME_TEXT).tolist()
    return [start for start in starts if overlap(ids[start : start + length], ids[:length]).mean() > _SAME_TEXT]
