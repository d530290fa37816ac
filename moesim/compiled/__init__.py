"""What compiled code is written with: `Struct`s, their `compiled` methods, and `Hook`s to call others'."""

from moesim.compiled.functions import allocating, compiled, is_on_disk, reordered
from moesim.compiled.hooks import Hook
from moesim.compiled.structs import (
    Bytes,
    Floats,
    Floats2,
    Floats3,
    Ids,
    Ints,
    Ints2,
    Singles,
    Singles2,
    Singles3,
    Struct,
)

__all__ = [
    "Bytes",
    "Floats",
    "Floats2",
    "Floats3",
    "Hook",
    "Ids",
    "Ints",
    "Ints2",
    "Singles",
    "Singles2",
    "Singles3",
    "Struct",
    "allocating",
    "compiled",
    "is_on_disk",
    "reordered",
]
