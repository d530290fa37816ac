"""Writes the table of known errors that reports quote.

    python benchmarks/servers.py PREDICTED.csv ...

Each file is what `moesim validate` wrote for servers or fleets, with `--presets` from a fit that did not see them. Put
it beside the table that it came from, since models are found from there. Only medians of groups are kept.
"""

import sys
from pathlib import Path

import pandas as pd

from moesim.accuracy.validation.reading import read_measurements
from moesim.accuracy.validation.servers import Servers
from moesim.study import known_errors

FEWEST = 5  # rows in a group


def errors(path: Path) -> pd.DataFrame:
    servers, predicted = Servers(), pd.read_csv(path)
    systems = [servers.deployment(servers.parse(row))[0] for row in read_measurements(path, {})[1].to_dict("records")]
    table = pd.DataFrame(map(known_errors.Kind.of, systems)).assign(
        stack=[each.hardware.gpu[0].stack.name for each in systems]
    )
    for name, figure in {"tpot": "ms", "ttft": "ttft_ms"}.items():
        table[name] = 100 * (predicted[f"predicted_{figure}"] / predicted[f"measured_{figure}"] - 1).abs()
    return table


if __name__ == "__main__":
    groups = pd.concat(errors(Path(name)) for name in sys.argv[1:]).groupby([*known_errors.Kind._fields, "stack"])
    table = groups.agg(rows=("tpot", "size"), tpot=("tpot", "median"), ttft=("ttft", "median")).round().astype(int)
    table[table["rows"] >= FEWEST].to_csv(Path(known_errors.__file__).with_name(known_errors.TABLE))
