"""Diffusion models as denoisers D(x, sigma, class), and the one sampler that serves them all (Karras et al., 2022)."""

import math
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor, nn

from harness.errors import InputError, blamed_on
from harness.rows import per_row

PRETRAINED_DDPM = "google/ddpm-cifar10-32"
SIGMA_DATA = 0.5
LARGEST_DENSE_INPUT = 256

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]


def _diffusers() -> ModuleType:
    try:
        import diffusers
    except ImportError:
        raise InputError(
            'generating images of this size needs the diffusers package: pip install ".[generate]"'
        ) from None
    module: ModuleType = diffusers
    return module


class PretrainedDdpm(nn.Module):
    """A noise predictor on a variance-preserving schedule, rewritten as a denoiser."""

    log_sigmas: Tensor

    def __init__(self) -> None:
        super().__init__()
        diffusers = _diffusers()
        with blamed_on(f"cannot get {PRETRAINED_DDPM}"):
            self.unet = diffusers.UNet2DModel.from_pretrained(PRETRAINED_DDPM, low_cpu_mem_usage=False)
            signal = diffusers.DDPMScheduler.from_pretrained(PRETRAINED_DDPM).alphas_cumprod
        self.register_buffer("log_sigmas", ((1 - signal) / signal).log() / 2)

    def forward(self, noisy: Tensor, sigma: Tensor, _: Tensor) -> Tensor:
        timestep = (sigma.log()[:, None] - self.log_sigmas).abs().argmin(1)
        noise: Tensor = self.unet(noisy / per_row(1 + sigma**2).sqrt(), timestep).sample
        return noisy - per_row(sigma) * noise


class _Dense(nn.Module):
    """Enough for 8x8 digits, so that the demo needs no extra package."""

    def __init__(self, pixels: int, classes: int, width: int = 256) -> None:
        super().__init__()
        self.classes, self.entry, self.exit = (
            nn.Embedding(classes, width),
            nn.Linear(pixels + 16, width),
            nn.Linear(width, pixels),
        )
        self.blocks = nn.ModuleList(nn.Sequential(nn.SiLU(), nn.Linear(width, width)) for _ in range(3))

    def forward(self, images: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        angles = level[:, None] * torch.arange(1, 9, device=level.device)
        hidden = self.entry(torch.cat([images.flatten(1), angles.sin(), angles.cos()], 1)) + 0.3 * self.classes(labels)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        output: Tensor = self.exit(hidden).view_as(images)
        return output


class _UNet(nn.Module):
    def __init__(self, channels: int, classes: int, wide: bool) -> None:
        super().__init__()
        self.unet = _diffusers().UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            num_class_embeds=classes,
            block_out_channels=(128, 256, 256) if wide else (16, 32, 64),
            layers_per_block=3 if wide else 1,
            norm_num_groups=32 if wide else 8,
            down_block_types=("DownBlock2D", "AttnDownBlock2D" if wide else "DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D" if wide else "UpBlock2D", "UpBlock2D"),
        )

    def forward(self, images: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        output: Tensor = self.unet(images, 100 * level, labels).sample
        return output


class Edm(nn.Module):
    """A network with EDM's preconditioning and loss. With one class it is unconditional."""

    def __init__(self, shape: tuple[int, int, int], classes: int, wide: bool) -> None:
        super().__init__()
        pixels = math.prod(shape)
        self.net = _Dense(pixels, classes) if pixels <= LARGEST_DENSE_INPUT else _UNet(shape[0], classes, wide)

    def forward(self, noisy: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        spread = per_row(sigma**2 + SIGMA_DATA**2).sqrt()
        output: Tensor = self.net(noisy / spread, sigma.log() / 4, labels)
        return (SIGMA_DATA / spread) ** 2 * noisy + per_row(sigma) * SIGMA_DATA / spread * output

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        sigma = (1.2 * torch.randn(len(images), device=images.device) - 1.2).exp()
        error: Tensor = self(images + per_row(sigma) * torch.randn_like(images), sigma, labels) - images
        return (per_row((sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2) * error.square()).mean()


def sample(denoiser: Denoiser, noise: Tensor, labels: Tensor, steps: int) -> Tensor:
    """Images in [-1, 1] from unit noise, by a second-order multistep solver that needs one pass a step."""
    sigmas = (torch.linspace(80 ** (1 / 7), 0.02 ** (1 / 7), steps) ** 7).tolist()
    images, earlier = noise * sigmas[0], None
    for sigma, following in pairwise([*sigmas, 0]):
        estimate = denoiser(images, images.new_full((len(images),), sigma), labels).clamp(-1, 1)
        if not following:
            break
        stride, aim = math.log(sigma / following), estimate
        if earlier:
            aim = estimate + (estimate - earlier[0]) * stride / (2 * earlier[1])
        images, earlier = aim.lerp(images, following / sigma), (estimate, stride)
    return estimate
