"""The command line. Each module here is one command: it parses, calls and prints.

A module's `command` function becomes `moesim NAME`, or `moesim trace NAME` for `trace_NAME.py`. Commands import
what they need inside that function, so that `--help` is quick.
"""

import atexit
import gc
import pkgutil
import shlex
import sys
from importlib import import_module
from typing import Annotated

import typer

from moesim.cli._outputs import held
from moesim.errors import InputError

_EXTRAS = {
    "torch": "models",
    "transformers": "models",
    "tokenizers": "models",
    "llama_cpp": "gguf",
    "huggingface_hub": "hub",
    "pyarrow": "export",
    "prometheus_client": "export",
    "distributed": "dask",
}

app = typer.Typer(
    help="Simulate Mixture-of-Experts inference from real routing traces.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_trace = typer.Typer(help="Fetch, look at, convert and synthesise routing traces.", no_args_is_help=True)
app.add_typer(_trace, name="trace")
for _module in (each for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")):
    _group = _trace if _module.name.startswith("trace_") else app
    _command = import_module(f"{__name__}.{_module.name}").command
    _summary = _command.__doc__.partition("\n")[0]  # or the list of commands would cut it short
    _group.command(_module.name.removeprefix("trace_"), short_help=_summary)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("moesim", version("moesim"))
        raise typer.Exit


@app.callback()
def _hold_outputs(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    context.with_resource(held)


def main() -> None:
    """Run a command. What the user can mend ends in one message and exit status 2."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Imports and figures make a million objects that last, and looking them over again and again takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="moesim")
    except InputError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        # This Python's pip finds moesim installed, and adds only the extra. Another's would look for it in a registry.
        pip = shlex.join([sys.executable, "-m", "pip", "install", f"moesim[{_EXTRAS[error.name]}]"])
        _refuse(f"This needs {error.name}. Run: {pip}")


def _refuse(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
