"""Teaching the image model to classify, and judging it."""

from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from moesim.models.bayes.checkpoint import Model
from moesim.models.bayes.config import ImageConfig
from moesim.models.bayes.image_data import augment, read_images
from moesim.models.bayes.image_model import ImageModel
from moesim.models.bayes.metrics import calibration_error, fit_temperature, separation, specialisation
from moesim.models.bayes.router import Routing, join_routings

EVALUATION_BATCH = 250
STRANGE_IMAGES = 1000
TILES = 4  # along each side of a scrambled image


class ImageTask:
    def __init__(self, config: ImageConfig, folder: Path, device: torch.device) -> None:
        self.splits, classes = read_images(folder, config.pixels)
        train = self.splits["train"]
        self.examples = self.rows = len(train)
        self.pixels, self.labels = train.pixels.to(device), train.labels.to(device)
        digest = sha256(train.pixels.contiguous().numpy().data)
        digest.update(train.labels.numpy().data)
        self.about = {"classes": classes, "fingerprint": digest.hexdigest()}

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return augment(self.pixels[rows]), self.labels[rows]

    def calibrate(self, model: Model) -> None:
        """Fit the temperature, on the validation split."""
        images = self.splits["validation"]
        model.get_buffer("temperature").mul_(fit_temperature(classify(model, images.pixels)[0], images.labels))

    def evaluate(self, model: Model, split: str, thorough: bool) -> tuple[dict[str, float], list[Routing]]:
        images = self.splits[split]
        logits, routings = classify(model, images.pixels)
        metrics = {
            "loss": float(F.cross_entropy(logits, images.labels)),
            "accuracy": float((logits.argmax(1) == images.labels).float().mean()),
            "ece": calibration_error(logits, images.labels),
        }
        if not thorough:
            return metrics, routings
        temperature = float(model.get_buffer("temperature"))
        confidence = logits.softmax(1).amax(1)
        metrics |= {
            "temperature": temperature,
            "ece_before_temperature": calibration_error(logits * temperature, images.labels),
            "confidence": float(confidence.mean()),
        }
        for name, pixels in out_of_distribution(images.pixels).items():
            strange = classify(model, pixels)[0].softmax(1).amax(1)
            metrics |= {f"confidence_{name}": float(strange.mean()), f"auroc_{name}": separation(confidence, strange)}
        if routings:
            metrics["specialisation"] = specialisation(routings[0].ids, images.labels, routings[0].logits.shape[1])
        return metrics, routings

    def probe(self) -> Tensor:
        return self.pixels[:1]


@torch.inference_mode()
def classify(model: Model, pixels: Tensor) -> tuple[Tensor, list[Routing]]:
    """The logits and the routing of some images, on the CPU."""
    assert isinstance(model, ImageModel)
    device = model.get_buffer("temperature").device
    logits, routings = zip(*(model(batch.to(device)) for batch in pixels.split(EVALUATION_BATCH)), strict=True)
    return torch.cat(logits).cpu(), join_routings(routings)


def out_of_distribution(pixels: Tensor) -> dict[str, Tensor]:
    """Images of no class: uniform noise, and real images cut into tiles and put together in another order."""
    generator = torch.Generator().manual_seed(0)
    size = pixels.shape[2]
    some = pixels[torch.randperm(len(pixels), generator=generator)[:STRANGE_IMAGES]].float()
    tile = {"kernel_size": size // TILES, "stride": size // TILES}
    tiles = F.unfold(some, **tile)  # [images, values, tiles]
    order = torch.rand(len(some), 1, tiles.shape[2], generator=generator).argsort(2)
    return {
        "noise": torch.randint(256, some.shape, generator=generator, dtype=torch.uint8),
        "scrambled": F.fold(tiles.take_along_dim(order, 2), size, **tile).byte(),
    }
