"""Reading another tool's `.pt` file without running anything in it."""

import warnings
from pathlib import Path
from typing import Any

from moesim.errors import InputError


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return path.suffix.lower() in (".pt", ".pth") or (start.startswith(b"PK") and b"/data.pkl" in start)


def read_torch(path: Path) -> Any:
    """Its plain values, with each tensor as a numpy array."""
    import torch  # only now, since most dumps are read without it

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.numel() * value.element_size() > value.untyped_storage().nbytes():
                raise ValueError("a tensor claims more values than the file holds")
            return (value.float() if value.is_floating_point() else value).detach().numpy()
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return plain(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged archive can fail in any way
            raise InputError(
                "this is damaged, or holds more than tensors and plain values, which could run code. "
                "Copy it again, or save only its tensors."
            ) from error
