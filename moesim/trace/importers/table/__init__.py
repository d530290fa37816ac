"""Home-made CSV or JSONL with flat rows and known column names. It is streamed, so it may be of any length.

`columns` says which column is which, `rows` gives each row its token, layer and slot, and `grid` holds the ids.
"""
