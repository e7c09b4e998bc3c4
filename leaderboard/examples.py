"""Adversarial examples as pictures, made from the user's copy of the data, since no entry holds an image."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.cluster import Cluster
from harness.data import Data, data_of
from harness.errors import InputError
from harness.evaluation import evaluate
from harness.record import PERTURBATIONS_FILE
from harness.result import load_perturbations
from harness.rows import TINY
from harness.subject import as_logits, device_of
from leaderboard.entry import Scored
from leaderboard.rebuilding import check_same_model, rebuild, weights_at_hand
from leaderboard.site.figures import Example, Seen

SHOWN = 3


def _picture(image: Tensor) -> str:
    file = io.BytesIO()
    pixels = image.mul(255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _examples(scored: Scored, data: Data) -> list[Example]:
    """The first examples that an attack broke, from the entry's stored perturbations or else attacked again."""
    main, stored = scored.main, scored.folder / "adaptive" / PERTURBATIONS_FILE
    chosen = np.flatnonzero(main.clean_correct & ~main.robust)[:SHOWN].tolist()
    if not chosen:
        return []
    model, few = rebuild(scored, data), data[torch.tensor(chosen)]
    check_same_model(scored, model)
    known = load_perturbations(stored, data[: chosen[-1] + 1]) if stored.exists() else {}
    replay = {place: known[index] for place, index in enumerate(chosen) if index in known}
    threat = main.threat
    result = evaluate(model, few, None, threat.norm, threat.eps, replay=replay, allow_chance=True, cluster=Cluster())

    @torch.no_grad()
    def seen(image: Tensor) -> Seen:
        scores = as_logits(model(image[None].clone().to(device_of(model))))[0]
        confidence, label = (scores if "softmax-output" in main.flags else scores.softmax(0)).max(0)
        return Seen(_picture(image), main.data.class_name(int(label)), float(confidence))

    examples = []
    for place, adversarial in sorted(result.found.items()):
        clean = few.images(torch.tensor([place]))[0]
        gain = 0.5 / float((adversarial - clean).abs().max() + TINY)
        perturbation = _picture(0.5 + gain * (adversarial - clean))
        examples.append(Example(chosen[place], seen(clean), perturbation, gain, seen(adversarial)))
    return examples


def examples_of(entries: Sequence[Scored], source: str | Data, run_code: bool = False) -> dict[str, list[Example]]:
    """For each entry that was measured on this data, and whose model needs no download and no unread code."""
    found: dict[str, Data] = {}
    refusals = []
    for sha256, record in {scored.main.data.sha256: scored.main for scored in entries}.items():
        try:
            found[sha256] = data_of(record, source)
        except InputError as refusal:
            refusals.append(refusal)
    if refusals and not found and isinstance(source, str):
        raise InputError(f"no entry was measured on the images of {source}: {refusals[0]}")
    matched = [(scored, found[scored.main.data.sha256]) for scored in entries if scored.main.data.sha256 in found]
    return {
        scored.entry.name: _examples(scored, data)
        for scored, data in matched
        if weights_at_hand(scored) and (run_code or not scored.entry.model.runs_code)
    }
