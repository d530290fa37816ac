"""A YAML 1.2 file as plain values, with each key's line. Keys and dates stay text, so a label `1.10` is not 1.1."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from moesim.errors import InputError
from moesim.text import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # after aliases are expanded

Place = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_PLAIN = {_TAG + kind for kind in ("null", "bool", "int", "float", "str", "seq", "map")}
_TAB_AFTER_TEXT = re.compile(r"(?<=\S) *\t[ \t]*")  # YAML allows it, and ruamel.yaml does not
_OPENS_TOO_MANY = re.compile(rf"(\[\s*){{{MAX_DEPTH + 1}}}")
_TOO_MANY = f"with aliases expanded, this is past the limit of {MAX_VALUES:,} values."
_TOO_DEEP = f"the nesting is past the limit of {MAX_DEPTH} levels. Flatten it."


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def where(self, place: Place) -> str:
        """The file, and the line of `place` or of the nearest key above it."""
        found: Place = ()
        for part in place:
            found = (*found, part) if (*found, part) in self.lines else found
        return f"{self.name}, line {self.lines[found]}" if found else self.name


def read_document(path: Path) -> Document:
    return parse_document(read_text(path, MAX_BYTES), str(path))


def parse_document(text: str, name: str) -> Document:
    document, yaml = Document(name), YAML(typ="safe", pure=True)
    if sum(map(text.count, (",", ": ", "- "))) > 2 * MAX_VALUES:  # parsing them would take many seconds
        raise InputError(f"{name}: {_TOO_MANY}")
    if _OPENS_TOO_MANY.search(text):  # as would these
        raise InputError(f"{name}: {_TOO_DEEP}")
    text = _TAB_AFTER_TEXT.sub(" ", text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    try:
        roots = [root for root in yaml.compose_all(text) if root.tag != _TAG + "null"]
        if len(roots) > 1:
            raise InputError(f"{name}, line {_line(roots[1])}: this is in a second document. Remove the '---' above.")
        if roots:
            _check(roots[0], (), document)
            document.value = yaml.constructor.construct_document(roots[0])
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{name}: {_TOO_DEEP}") from error
    except MarkedYAMLError as error:
        mend = "Indent with spaces, close every bracket, or quote text that starts with a symbol."
        line = error.problem_mark.line + 1
        raise InputError(f"{name}, line {line}: this is not YAML: {error.problem}. {mend}") from error
    except (YAMLError, ValueError, LookupError) as error:  # a control character, or a value that belies its tag
        raise InputError(f"{name}: this is not YAML: {str(error).splitlines()[0]}. Remove or quote it.") from error
    return document


def _check(node: Node, place: Place, document: Document) -> None:
    """Note the lines, and refuse what no scenario holds, before any value is built."""
    if len(place) > MAX_DEPTH:
        raise InputError(f"{document.where(place)}: {_TOO_DEEP}")
    if len(document.lines) > MAX_VALUES:
        raise InputError(f"{document.name}: {_TOO_MANY}")
    if node.tag == _TAG + "timestamp":
        node.tag = _TAG + "str"
    if node.tag not in _PLAIN:
        raise InputError(f"{document.where(place)}: a scenario holds plain values only, and this is {node.tag}.")
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            document.lines[*place, index] = _line(item)
            _check(item, (*place, index), document)
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if not isinstance(key, ScalarNode):
            raise InputError(f"{document.name}, line {_line(key)}: a key must be plain text.")
        if first := document.lines.get((*place, key.value)):  # the library lets it pass beside a `<<`
            raise InputError(
                f"{document.name}, line {_line(key)}: '{key.value}' is already on line {first}. Remove one."
            )
        document.lines[*place, key.value] = _line(key)
        key.tag = _TAG + ("merge" if key.value == "<<" else "str")
        _check(value, (*place, key.value), document)


def _line(node: Node) -> int:
    return node.start_mark.line + 1
