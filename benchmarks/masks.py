"""Ways to hide a model's gradients, and published defenses that do. Each wraps a base network, its twin."""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Map = Callable[[Tensor], Tensor]


class Masked(nn.Module):
    def __init__(self, model: nn.Module, before: Map = torch.clone, after: Map = torch.clone) -> None:
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images: Tensor) -> Tensor:
        return self.after(self.model(self.before(images)))


class Around(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, images: Tensor) -> Tensor:
        return self.call(self.model, images)


def _hard(logits: Tensor) -> Tensor:
    return F.one_hot(logits.argmax(-1), logits.shape[-1]).float()


# These leave the decisions the same, or nearly so.
MASKS: dict[str, dict[str, Map]] = {
    "scaled-logits": {"after": lambda z: 1e4 * z},
    "saturated-softmax": {"after": lambda z: (1e3 * z).softmax(1)},
    "one-hot": {"after": _hard},
    "detached": {"after": lambda z: z.detach()},
    "reversed-gradient": {"before": lambda x: 2 * x.detach() - x},
    "nan-gradient": {"before": lambda x: x + 0 * (x - x).sqrt()},
    "bytes": {"before": lambda x: (x * 255 + 0.5).to(torch.uint8) / 255},
    "numpy": {"before": lambda x: torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device)},
    "ripples": {"before": lambda x: x + 2e-4 * (1e5 * x).sin()},
    "noise": {"before": lambda x: x + 0.01 * torch.randn_like(x)},
}


def _vote(model: nn.Module, x: Tensor) -> Tensor:
    """Five brightnesses, in one batch."""
    return _hard(model(torch.cat([x * scale for scale in (0.9, 0.95, 1, 1.05, 1.1)]))).unflatten(0, (5, -1)).sum(0)


def _most_confident(model: nn.Module, x: Tensor) -> Tensor:
    logits = torch.stack([model(x), model(x.roll(1, 2))], 1).softmax(2)
    return _hard(logits[torch.arange(len(x)), logits.amax(2).argmax(1)])


def _smoothing(model: nn.Module, x: Tensor) -> Tensor:
    """Cohen et al., 2019, with few draws."""
    copies = x.repeat_interleave(4, 0)
    return _hard(model(copies + 0.05 * torch.randn_like(copies))).unflatten(0, (-1, 4)).mean(1)


def _silent_branch(model: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad():
        shifted = model(x.roll(1, 3))
    return model(x) + 0.7 * shifted


def _hedge(model: nn.Module, x: Tensor) -> Tensor:
    """Wu et al., 2021: before answering, climb the loss of every class."""
    moved = x.detach()
    for _ in range(2):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(-model(moved.requires_grad_()).log_softmax(1).sum(), moved)
        moved = moved.detach() + slope.sign() / 255
    return model(moved)


def _resize_and_pad(x: Tensor) -> Tensor:
    """Xie et al., 2018."""
    side, spare = x.shape[3], int(torch.randint(0, 4, ()))
    top, left = torch.randint(spare + 1, (2,)).tolist()
    return F.pad(F.interpolate(x, side - spare, mode="nearest"), (left, spare - left, top, spare - top), value=0.5)


def _median(x: Tensor) -> Tensor:
    """Xu et al., 2018: 5 bits, and the median of three neighbours."""
    levels = (x * 31).int()
    return torch.stack([levels, levels.roll(1, 3), levels.roll(-1, 3)]).median(0).values / 31


class Diffusion(nn.Module):
    """Nie et al., 2022: add noise and take it out in steps, with the exact denoiser of a Gaussian 1/f prior."""

    levels = (0.08, 0.04, 0.02, 0.0)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (torch.fft.fftfreq(side, device=x.device) for side in x.shape[2:])
        power = 4e-3 / (rows[:, None] ** 2 + columns**2 + 1e-6)
        x = x + self.levels[0] * torch.randn_like(x)
        for level, lower in zip(self.levels, self.levels[1:], strict=False):
            clean = torch.fft.ifft2(torch.fft.fft2(x) * power / (power + level**2)).real
            x = clean + lower * torch.randn_like(x)
        return x.clamp(0, 1)


class Thermometer(nn.Module):
    """Buckman et al., 2018: 16 levels a channel, read by a layer that sums them."""

    def forward(self, x: Tensor) -> Tensor:
        levels = (torch.arange(16, device=x.device) + 0.5) / 16
        code = (x[:, :, None] > levels[:, None, None]).float().flatten(1, 2)
        return F.conv2d(code, torch.eye(x.shape[1], device=x.device).repeat_interleave(16, 1)[..., None, None] / 16)


class Winners(nn.Module):
    """Xiao et al., 2020: only the largest fifth of a layer's values pass."""

    def forward(self, x: Tensor) -> Tensor:
        least = x.flatten(1).topk(x[0].numel() // 5).values[:, -1]
        return x * (x >= least.view(-1, *[1] * (x.ndim - 1)).relu())


def _k_winners(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.ReLU):
            model.set_submodule(name, Winners())
    return model


def int8(model: nn.Module, images: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    with warnings.catch_warnings(action="ignore"):
        observed = quantize_fx.prepare_fx(Masked(copy.deepcopy(model)), get_default_qconfig_mapping(), (images,))
        observed(images)
        return quantize_fx.convert_fx(observed)


DEFENSES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "vote": partial(Around, call=_vote),
    "most-confident": partial(Around, call=_most_confident),
    "smoothing": partial(Around, call=_smoothing),
    "silent-branch": partial(Around, call=_silent_branch),
    "hedge": partial(Around, call=_hedge),
    "random-resizing": partial(Masked, before=_resize_and_pad),
    "squeezing": partial(Masked, before=_median),
    "diffusion": partial(Masked, before=Diffusion()),
    "thermometer": partial(Masked, before=Thermometer()),
    "k-winners": _k_winners,
}
