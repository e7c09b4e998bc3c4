"""An exponential moving average of weights."""

import torch
from torch import Tensor, nn

from zoo.network import Network


class Average(nn.Module):
    def __init__(self, live: Network, blank: Network, decay: float, statistics: bool = False) -> None:
        super().__init__()
        self.net, self.decay = blank, decay
        self.net.load_state_dict(live.state_dict())
        self.weights: tuple[list[Tensor], list[Tensor]] = list(blank.parameters()), list(live.parameters())
        self.statistics: tuple[list[Tensor], list[Tensor]] = [], []
        for (name, own), theirs in zip(blank.named_buffers(), live.buffers(), strict=True):
            averaged = statistics and name.endswith(("running_mean", "running_var"))
            targets, sources = self.weights if averaged else self.statistics
            targets.append(own)
            sources.append(theirs)

    @torch.no_grad()
    def update(self, step: Tensor) -> None:
        # The cap keeps a short run from staying near its initial weights.
        decay = ((1 + step) / (10 + step)).clamp_max(self.decay)
        moves = torch._foreach_sub(self.weights[1], self.weights[0])
        torch._foreach_mul_(moves, 1 - decay)
        torch._foreach_add_(self.weights[0], moves)

    def finish_epoch(self) -> None:
        """Unless it has its own, the average runs on the live model's BatchNorm statistics, as in Rebuffi et al."""
        for own, live in zip(*self.statistics, strict=True):
            own.copy_(live)
