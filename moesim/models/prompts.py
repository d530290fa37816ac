"""Prompts, how they are answered, and their files: a prompt a line, or JSONL."""

import json
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from moesim.errors import InputError, suggest
from moesim.tables import key
from moesim.text import parse_json

MAX_BYTES = 256 << 20
_TEXT_KEYS = ("prompt", "text", "question", "instruction", "input", "content")
_SECOND_HALVES = dict.fromkeys(("instruction", "question"), ("input", "context"))  # data sets split a prompt in two
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TODAY = date(2025, 1, 1)  # some chat templates print the date, and the same command should give the same trace
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Prompt:
    place: str  # the file and line, for messages
    messages: list[dict[str, str]]  # each has a role and a content

    @property
    def text(self) -> str:
        """For a model that has no chat template."""
        return "\n\n".join(message["content"] for message in self.messages)

    def with_system(self, system: str | None) -> "Prompt":
        """One that has a system message keeps its own."""
        if not system or any(message["role"] == "system" for message in self.messages):
            return self
        return Prompt(self.place, [{"role": "system", "content": system}, *self.messages])

    def checked(self, tokens: list[int], new_tokens: int, limit: int | None) -> list[int]:
        """Its tokens, if they and the new ones fit a context of `limit`."""
        if limit and len(tokens) + new_tokens - 1 > limit:
            raise InputError(
                f"{self.place}: {len(tokens):,} tokens and {new_tokens:,} new ones do not fit the model's context "
                f"of {limit:,}. Shorten the prompt, or lower --new-tokens."
            )
        if not tokens:
            raise InputError(f"{self.place}: the tokenizer makes no tokens of it. Check the model's tokenizer files.")
        return tokens


@dataclass(frozen=True)
class Sampling:
    """How requests are generated. A temperature of None is the model's own setting, and 0 is greedy."""

    new_tokens: int = 128
    batch_size: int = 16
    temperature: float | None = None
    seed: int = 0
    chat: bool = True
    system: str | None = None


def with_fixed_date(template: str) -> str:
    return _CLOCK.sub(lambda call: json.dumps(TODAY.strftime(call[2])), template)


def read_prompts(path: Path) -> list[Prompt]:
    """Blank lines are skipped. A JSON line is a string, or an object with a `prompt` or with chat `messages`."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".docx", ".rtf", ".parquet"):
        raise InputError(f"{path}: this is not plain text or JSONL. Save the prompts one a line, as .txt.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: the file is over {MAX_BYTES >> 20} MiB. Capture a sample of its prompts.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path}: this is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    lines = {f"{path}, line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if path.suffix.lower() not in _JSON_SUFFIXES and not re.match(r'\s*\{\s*"', text):
        records: dict[str, Any] = lines
    elif text.lstrip().startswith("["):
        records = {f"{path}, item {number}": item for number, item in enumerate(parse_json(text, str(path)), 1)}
    else:
        records = {place: parse_json(line, place) for place, line in lines.items() if not line.startswith("#")}
    if not records:
        raise InputError(f"{path}: there are no prompts. Write one a line.")
    return [Prompt(place, _messages(record, place)) for place, record in records.items()]


def _messages(record: Any, place: str) -> list[dict[str, str]]:
    fields = {key(name): value for name, value in record.items()} if isinstance(record, dict) else {"prompt": record}
    system = [{"role": "system", "content": _text(fields["system"], place, "system")}] if fields.get("system") else []
    return system + _turns(fields, place)


def _turns(fields: dict[str, Any], place: str) -> list[dict[str, str]]:
    if isinstance(chat := fields.get("messages"), list) and chat:
        turns = [{key(name): value for name, value in turn.items()} if isinstance(turn, dict) else {} for turn in chat]
        return [{"role": _role(turn, place), "content": _text(turn.get("content"), place, "content")} for turn in turns]
    name = next((name for name in _TEXT_KEYS if name in fields), None)
    if name is None:
        raise InputError(f"{place}: there is no 'prompt' or 'messages', only: {', '.join(fields)[:200]}. Rename one.")
    parts = [name, *(other for other in _SECOND_HALVES.get(name, ()) if fields.get(other))]
    return [{"role": "user", "content": "\n\n".join(_text(fields[part], place, part) for part in parts)}]


def _role(turn: dict[str, Any], place: str) -> str:
    """Many chat templates silently drop a turn whose role they do not know."""
    role = key(_text(turn.get("role"), place, "role"))
    if role not in _ROLES:
        raise InputError(f"{place}: there is no role '{role[:40]}'. {suggest(role, _ROLES)}")
    return role


def _text(value: Any, place: str, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{place}: '{name}' is empty or is not text. Fill it or remove the line.")
    if re.search(r"[\ud800-\udfff]", value):
        raise InputError(f"{place}: '{name}' has half of a \\u surrogate pair. Remove it.")
    return value.strip()
