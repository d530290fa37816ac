"""From a model's config or the headers of its weights to the fields of a Model. `sources` picks the reader."""
