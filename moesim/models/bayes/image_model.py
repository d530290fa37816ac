"""The image model: ResNet-18, a few features, and one MoE layer whose experts give the class logits."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from moesim.errors import InputError
from moesim.models.bayes.config import ImageConfig
from moesim.models.bayes.layer import SparseMoE
from moesim.models.bayes.router import Routing

# Of ImageNet's red, green and blue, which pretrained weights expect to have been taken out.
CHANNEL_MEAN = (0.485, 0.456, 0.406)
CHANNEL_STD = (0.229, 0.224, 0.225)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shrink = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shrink)

    def forward(self, x: Tensor) -> Tensor:
        return (self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))).relu_()


class ResNet18(nn.Module):
    """Its parts bear the names that timm's and torchvision's weight files use."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(inputs * width, outputs * width), Residual(outputs * width, outputs * width))
            for inputs, outputs in ((1, 1), (1, 2), (2, 4), (4, 8))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, stride=2, padding=1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))

    def load_pretrained(self, source: str) -> None:
        """Take the weights of a safetensors file, or of a Hugging Face repository."""
        path = source if Path(source).suffix == ".safetensors" else _download(source)
        try:
            self.load_state_dict({name: value for name, value in load_file(path).items() if not name.startswith("fc.")})
        except (RuntimeError, SafetensorError, OSError) as error:
            raise InputError(
                f"model.init: {source} does not hold a ResNet-18 of width {self.conv1.out_channels}. "
                "Use timm/resnet18.a1_in1k with width 64, or scratch."
            ) from error


class ImageModel(nn.Module):
    def __init__(self, config: ImageConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        self.backbone = ResNet18(config.width)
        self.project = nn.Sequential(nn.Linear(8 * config.width, config.hidden), nn.LayerNorm(config.hidden))
        self.moe = SparseMoE(config, classes)
        self.register_buffer("temperature", torch.ones(()))  # divides the logits; fitted after training

    def forward(self, images: Tensor) -> tuple[Tensor, list[Routing]]:
        """Bytes `[images, 3, pixels, pixels]` to logits `[images, classes]`, with the one layer's routing."""
        mean, std = torch.tensor([CHANNEL_MEAN, CHANNEL_STD], device=images.device)[..., None, None]
        # With the channels last, PyTorch's CPU kernel for a narrow 1 × 1 convolution crashes in the backward pass.
        x = ((images / 255 - mean) / std).contiguous()
        x = F.interpolate(x, scale_factor=self.config.upscale, mode="bilinear")
        logits, routing = self.moe(self.project(self.backbone(x).float()))
        return logits / self.temperature, [routing] if routing else []


def _download(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        raise InputError(
            f"model.init: cannot get {repository} from Hugging Face ({type(error).__name__}). "
            "Check the name and the network, or give a .safetensors file, or scratch."
        ) from error
