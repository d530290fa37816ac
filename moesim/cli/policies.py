"""`moesim policies`."""

import inspect
from typing import Annotated

import typer

from moesim.cli._shared import Plugins


def command(
    plugins: Plugins = None, markdown: Annotated[bool, typer.Option("--markdown", help="Print a table.")] = False
) -> None:
    """List the policies, with their options and defaults."""
    from moesim.policies.registry import DEFAULTS, find, names, options_of
    from moesim.study.plugins import load_plugins

    load_plugins(plugins or [])
    if markdown:
        print("| Kind | Name | What it does | Options |\n|---|---|---|---|")
    for kind, default in DEFAULTS.items():
        if not markdown:
            print(f"{kind} (default: {default})")
        for name in names(kind):
            policy = find(kind, name)
            summary = " ".join((inspect.getdoc(policy) or "").split("\n\n")[0].split())
            summary += " Lossy." * policy.lossy
            options = [option + ("" if value in (None, "") else f": {value}") for option, value in options_of(policy)()]
            if markdown:
                print(f"| `{kind}` | `{name}` | {summary} | {', '.join(f'`{each}`' for each in options)} |")
            else:
                print(f"  {name:<19}{summary}" + (f"\n{'':<21}Options: {', '.join(options)}" if options else ""))
