"""Other tools' dumps, made into traces.

`detect` gives a file to one reader: `engines/`, `arrays`, `table/` or `nested/`. Each returns a `Dump`, which
`importing` puts through `checks` and saves. A step that cannot go on raises a `Refusal` with options that may help,
and `mending` tries those before the user sees them.
"""

from moesim.trace.importers.detect import load_expert_map, read_dump
from moesim.trace.importers.dump import Dump, Options
from moesim.trace.importers.importing import import_dump, read_trace

__all__ = ["Dump", "Options", "import_dump", "load_expert_map", "read_dump", "read_trace"]
