"""Any other home-made dump. It is read whole, and its layout is worked out. `reader` takes these steps:

| Module | Step |
|---|---|
| `values`, `text_rows` | The file becomes plain lists and objects |
| `leaves` | Every list of ids is found, with the keys and levels that lead to it |
| `regrouping` | Ids that are grouped otherwise become a list for each token and layer |
| `axes` | Each level is found to run over requests, tokens or layers |
| `tokens` | The leaves are put together as tokens, and those as requests |
| `selects` | Where a step fails, expressions for `--select` are proposed |
"""
