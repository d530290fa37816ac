"""Keeps a machine's paths and a system prompt out of what is written to be passed on."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import Any

_ABSOLUTE = re.compile(r"(/|[A-Za-z]:[\\/]|\\\\)[^\s/]")
_FOLDERS = re.compile(r"(?<![^\s'\"`(\[=])(?:/[^\s/'\"`]+)+/(?=[^\s/])")  # of an absolute path within a sentence
_OPTION = re.compile(r"^(--[\w-]+=|-\w)")  # with its value in the same word
_WITHHELD = "WITHHELD"


def is_absolute(text: str) -> bool:
    """On any system, since files travel."""
    return bool(_ABSOLUTE.match(text))


def with_texts(value: Any, change: Callable[[str], str], key: object = None) -> Any:
    """A copy of nested mappings and lists with each text changed. Of the keys, only those of `sha256` are paths."""
    if isinstance(value, dict) and key == "sha256":
        return {change(path): digest for path, digest in value.items()}
    if isinstance(value, dict):
        return {name: each if name == "title" else with_texts(each, change, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def texts(value: Any) -> list[str]:
    """Every text that `with_texts` would change."""
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    with_texts(value, note)
    return found


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each path's last part, with as many folders before it as tell it from the others."""
    parts = {path: PureWindowsPath(path).parts[1:] or (path,) for path in paths}  # that class reads both slashes
    names: dict[str, str] = {}
    for depth in range(1, max(map(len, parts.values()), default=0) + 1):
        ends = Counter(each[-depth:] for each in parts.values())
        names = {path: "/".join(each[-depth:]) for path, each in parts.items() if ends[each[-depth:]] == 1} | names
    return {path: names.get(path, "/".join(each)) for path, each in parts.items()}


def without_paths(value: Any, is_path: Callable[[str], bool] = is_absolute) -> Any:
    """`value` with each path in it cut down to its name, in sentences too."""
    names = short_names(filter(is_path, texts(value)))
    longest_first = sorted(filter(is_absolute, names), key=len, reverse=True)

    def cut(text: str) -> str:
        if text in names:
            return names[text]
        for path in longest_first:  # these may have spaces in them
            text = text.replace(path, names[path])
        return _FOLDERS.sub("", text)

    return with_texts(value, cut)


def without_system_prompt(words: list[str]) -> list[str]:
    """Of a command line."""
    return [
        _WITHHELD if before == "--system" else f"--system={_WITHHELD}" if word.startswith("--system=") else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def shareable(provenance: dict[str, Any]) -> dict[str, Any]:
    """A trace's provenance, without paths or the text of `--system`."""
    try:
        words = without_system_prompt(shlex.split(provenance.get("command") or ""))
    except ValueError:  # it is no command line, so the end of that text cannot be found
        words = provenance["command"].partition("--system")[0].split()
    options = [_OPTION.split(word, 1) for word in words]
    cleaned = without_paths([provenance, options])
    command = shlex.join("".join(option) for option in cleaned[1])
    return cleaned[0] | ({"command": command} if "command" in provenance else {})
