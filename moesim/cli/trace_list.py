"""`moesim trace list`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole catalogue as data.")] = False,
) -> None:
    """List the public traces that `moesim trace get` fetches."""
    from moesim.report.text import aligned
    from moesim.trace.catalogue import catalogue

    entries = catalogue().values()
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries], indent=1))
        return
    rows = ([each.name, f"{each.tokens:,}", str(each.requests), each.licence, each.repository] for each in entries)
    print(*aligned([["name", "tokens", "requests", "licence", "from"], *rows], left=(0, 3, 4)), sep="\n")
    print("\nFetch one with `moesim trace get NAME`.")
