"""Ways to hide a model's gradients that leave its decisions the same, or nearly so."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Map = Callable[[Tensor], Tensor]


class Masked(nn.Module):
    def __init__(self, model: nn.Module, before: Map = torch.clone, after: Map = torch.clone) -> None:
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images: Tensor) -> Tensor:
        return self.after(self.model(self.before(images)))


MASKS: dict[str, dict[str, Map]] = {
    "scaled-logits": {"after": lambda z: 1e4 * z},
    "saturated-softmax": {"after": lambda z: (1e3 * z).softmax(1)},
    "one-hot": {"after": lambda z: nn.functional.one_hot(z.argmax(1), z.shape[1]).float()},
    "detached": {"after": lambda z: z.detach()},
    "reversed-gradient": {"before": lambda x: 2 * x.detach() - x},
    "nan-gradient": {"before": lambda x: x + 0 * (x - x).sqrt()},
    "bytes": {"before": lambda x: (x * 255 + 0.5).to(torch.uint8) / 255},
    "numpy": {"before": lambda x: torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device)},
    "ripples": {"before": lambda x: x + 2e-4 * (1e5 * x).sin()},
    "noise": {"before": lambda x: x + 0.01 * torch.randn_like(x)},
}
