"""Options that several commands share, and how they are read."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from harness.errors import InputError, blamed_on
from zoo.spec import ModelSpec

Model = Annotated[
    str,
    Argument(
        help="A zoo entry, a trained or save_pretrained folder, an architecture, "
        "hf:OWNER/REPO, timm:NAME, torchvision:NAME, robustbench:NAME or FILE.py:factory."
    ),
]
Weights = Annotated[str | None, Option(help="A file, a folder of shards, a URL or hf:OWNER/REPO[/FILE][@REVISION].")]
WeightsKey = Annotated[str | None, Option(help="Which state dict to take from a checkpoint that has several.")]
Sha256 = Annotated[str | None, Option(help="The hash that the weights file must have.")]
Mean = Annotated[str | None, Option(help="Normalize inside the model, as in 0.49,0.48,0.45.")]
Std = Annotated[str | None, Option(help="Goes with --mean.")]
Activation = Annotated[str | None, Option(help="For an architecture by name.  [default: relu]")]
ClassNames = Annotated[
    str | None, Option(help="The model's classes in the order of its outputs: a,b,c, a file, or `numbers`.")
]
Resize = Annotated[
    bool | None, Option("--resize/--no-resize", help="Whether a library's model gets images of its own size.")
]
ChannelsLast = Annotated[bool, Option("--channels-last", help="The model takes NHWC images.")]
DataSource = Annotated[str | None, Option("--data", help="A name (cifar10, digits, ...) or a path.")]
Count = Annotated[
    int | None, Option("--n", help="Use the first N test examples; of each class, if the data is sorted.")
]
ImageSize = Annotated[int | None, Option(help="Resize and centre-crop picture files to this size.")]
Classes = Annotated[int | None, Option(min=2, help="The number of classes, if the data does not hold them all.")]
Norm = Annotated[str | None, Option(help="Linf, L2 or L1.  [default: Linf, or the model's own]")]
Eps = Annotated[str | None, Option(help="A number or a fraction.  [default: 8/255, or the model's own]")]
Seed = Annotated[int, Option(help="Fixes every random draw.")]
Claim = Annotated[
    str | None, Option("--claimed-accuracy", help="Stop if clean accuracy is far from this, as in 0.85 or 85%.")
]
AllowChance = Annotated[bool, Option("--allow-chance", help="Go on though clean accuracy is near chance.")]
Certify = Annotated[bool, Option("--certify", help="Also certify with interval bounds.")]
BatchSize = Annotated[int | None, Option(help="[default: what fits the cache or the card]")]
Device = Annotated[str | None, Option(help="cpu, mps, cuda or cuda:N.  [default: $EPSBOARD_DEVICE, or the fastest]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace other work that is in the way.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON value.")]
Results = Annotated[Path, Option(help="The folder of entries.")]
RunCode = Annotated[bool, Option("--run-code", help="Run the submitter's Python, if the entry needs it.")]
Scale = Annotated[str, Option(help="demo, cpu, scarce, gpu or paper.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override a setting of the recipe or its defense.")
]


def chatter_to_stderr() -> redirect_stdout[Any]:
    """Keeps what the user's code prints out of the command's own output."""
    return redirect_stdout(sys.stderr)


def _numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    with blamed_on(f"{option} takes numbers between commas"):
        return None if text is None else tuple(map(float, re.split(r"[,\s]+", text.strip("[]() ,"))))


def _model_spec(
    model: Model,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    sha256: Sha256 = None,
    mean: Mean = None,
    std: Std = None,
    activation: Activation = None,
    class_names: ClassNames = None,
    resize: Resize = None,
    channels_last: ChannelsLast = False,
) -> ModelSpec:
    with blamed_on("bad model options"):
        return ModelSpec(
            model=model,
            weights=weights,
            weights_key=weights_key,
            sha256=sha256,
            mean=_numbers(mean, "--mean"),
            std=_numbers(std, "--std"),
            activation=activation,
            class_names=class_names,
            resize=resize,
            channels_last=channels_last or None,
        )


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Put the options that describe a model in place of a command's first parameter, `spec`."""
    shared = signature(_model_spec).parameters
    parameters = [*shared.values(), *list(signature(command).parameters.values())[1:]]

    @wraps(command)
    def with_options(**options: Any) -> None:
        command(_model_spec(**{name: options.pop(name) for name in shared}), **options)

    return _with_parameters(with_options, parameters)


def takes_device(command: Callable[..., None]) -> Callable[..., None]:
    """Add --device, which sets what `best_device` answers."""

    @wraps(command)
    def on_device(device: str | None, **options: Any) -> None:
        if device:
            from harness.hardware import choose_device

            choose_device(device)
        command(**options)

    option = Parameter("device", Parameter.KEYWORD_ONLY, default=None, annotation=Device)
    return _with_parameters(on_device, [*signature(command).parameters.values(), option])


def _with_parameters(command: Callable[..., None], parameters: list[Parameter]) -> Callable[..., None]:
    command.__signature__ = Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def parse_claim(text: str | None) -> float | None:
    if text is None:
        return None
    with blamed_on("--claimed-accuracy takes a fraction or a percentage"):
        value = float(text.strip().removesuffix("%"))
    return value / 100 if "%" in text or value > 1 else value


def parse_settings(pairs: list[str] | None, seed: int | None) -> dict[str, Any]:
    """Values are JSON where they parse as such, and text otherwise."""
    settings: dict[str, Any] = {} if seed is None else {"seed": seed}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, but got {pair!r}")
        try:
            value = json.loads(text)
        except ValueError:
            value = None if text.lower() == "none" else text
        settings[name.strip().replace("-", "_")] = value
    return settings
