"""An exponential moving average of weights."""

import torch
from torch import nn

from zoo.network import Network


class Average(nn.Module):
    def __init__(self, live: Network, blank: Network, decay: float) -> None:
        super().__init__()
        self.net, self.decay = blank, decay
        self.net.load_state_dict(live.state_dict())
        self.weights = list(blank.parameters()), list(live.parameters())
        self.statistics = list(blank.buffers()), list(live.buffers())

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The cap keeps a short run from staying near its initial weights.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(*self.weights, 1 - decay)  # type: ignore[arg-type]

    def finish_epoch(self) -> None:
        """The average runs on the live model's BatchNorm statistics, as in Rebuffi et al."""
        for own, live in zip(*self.statistics, strict=True):
            own.copy_(live)
