"""An entry: who made a model, how to rebuild it, and its evaluations."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from harness.errors import InputError, blamed_on
from harness.record import PROTOCOL_VERSIONS, RECORD_FILE, Finding, Record, Sha256
from harness.storage import Document, Frozen
from leaderboard.heads import head_of
from zoo.card import ExtraData, pretrained_names
from zoo.methods import METHODS
from zoo.spec import ModelSpec

ENTRY_FILE = "entry.json"
PROFILE_FILE = "profile.json"
BUNDLE = "model"  # the folder for an entry's own weights and code
# Every entry has these on all its examples, and is ranked by the worst case over all that it has.
BOARD_PROTOCOLS = ("pgd", "adaptive")
NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._+-]{0,98}[A-Za-z0-9])?")
MAX_DETAILS_BYTES = 2**16
OURS = "our own recipe, not like for like"


def superseded(protocol: str, version: int) -> str:
    """Words for a figure from an earlier version of its protocol; none for a current one."""
    current = PROTOCOL_VERSIONS.get(protocol, version)
    return f"version {version} of {protocol}, which is weaker than the current version {current}" * (version < current)


def checked_name(name: str) -> str:
    if not NAME.fullmatch(name) or name.lower() == "leaderboard.csv":
        raise InputError(
            f"{name!r} cannot name an entry: use up to 100 letters, digits and . _ + -, with no sign at either end"
        )
    return name


def check_outside_entries(folder: Path) -> None:
    """An entry's evaluations must agree with each other, so nothing may replace one of them alone."""
    for entry in folder.resolve(), folder.resolve().parent:
        if (entry / ENTRY_FILE).exists():
            raise InputError(
                f"{folder} belongs to the entry {entry.name}, which writing there would damage; "
                "use a copy of it, or replace the entry with `epsboard submit --overwrite`"
            )


Name = Annotated[str, AfterValidator(checked_name)]
Text = Annotated[str, Field(max_length=2000)]


class Details(Frozen):
    """What a submitter says about a model."""

    title: Text = ""
    paper: Text = ""
    paper_url: Annotated[str, Field(pattern=r"^(https?://\S+)?$")] = ""
    authors: Text = ""
    venue: Text = ""
    architecture: Text = ""
    family: Text = "Submitted"
    extra_data: ExtraData | None = None  # None where it is not stated
    train_seconds: float | None = Field(default=None, ge=0)
    notes: Text = ""

    @field_validator("extra_data", mode="before")
    @classmethod
    def _kind_alone(cls, value: Any) -> Any:
        return {"kind": value.strip().lower()} if isinstance(value, str) else value

    @field_validator("authors", mode="before")
    @classmethod
    def _joined(cls, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value


class _TextLoader(yaml.BaseLoader):
    """Every value stays text, so that a title such as `no` or `1.10` is not reinterpreted."""

    def construct_scalar(self, node: Any) -> str:
        # JSON escapes a character such as an emoji as two surrogates, which YAML leaves apart.
        return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        tidy = {str(key).strip().lower().replace("-", "_").replace(" ", "_"): value for key, value in mapping.items()}
        if len(tidy) < len(node.value):
            raise ValueError(f"a key is given twice in the block at line {node.start_mark.line + 1}")
        return {key: value for key, value in tidy.items() if value not in ("", "null", "~")}


def read_details(path: Path | None, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Details:
    """From a YAML or JSON file, with the options that were given taking precedence."""
    with blamed_on(f"bad entry details{f' in {path}' if path else ''}"):
        if path and path.stat().st_size > MAX_DETAILS_BYTES:
            raise ValueError(f"the file is past the limit of {MAX_DETAILS_BYTES // 1024} KiB")
        text = path.read_text(encoding="utf-8-sig") if path else "{}"
        # YAML takes neither tabs nor no-break spaces for spaces.
        written = yaml.load(text.expandtabs(2).replace("\xa0", " "), _TextLoader)
        if not isinstance(written, dict):
            raise ValueError("expected lines of `key: value`")
        return Details.model_validate(
            {**defaults, **written, **{key: value for key, value in options.items() if value is not None}}
        )


class Entry(Document):
    format: Literal[3] = 3  # type: ignore[assignment]
    name: Name
    details: Details
    model: ModelSpec  # local files are relative to the entry's folder
    scale: str = ""  # of a zoo row
    recipe: str = ""
    seed: int | None = None  # of its training
    trained_on: str = ""
    hardware: Text = ""  # on which `train_seconds` were measured
    alarms: list[str] = Field(default_factory=list)
    caveat: Text = ""  # shown beside its name wherever it is ranked
    rerun: list[str]
    evaluations: list[Name]  # folders beside this file
    heads: dict[PositiveInt, Sha256] = Field(default_factory=dict)  # the hash of the first so many examples

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Format 1 lacks `seed` and `hardware`. Formats 1 and 2 lack `caveat`, `heads` and library preprocessing."""
        if not isinstance(stored, dict) or stored.get("format") not in (1, 2):
            return stored
        method = METHODS.get(str(stored.get("recipe")))
        model = ModelSpec.model_validate(stored.get("model")).as_released()
        return {"caveat": OURS if method and method.ours else ""} | stored | {"format": 3, "model": model}

    @property
    def has_weights(self) -> bool:
        """A zoo row names itself as its model, and the package ships the weights of only some."""
        return not self.scale or self.model.model != self.name or self.name in pretrained_names()


class Profile(Document):
    model_sha256: Sha256
    curve: list[tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0, le=1)]]]  # eps, robust accuracy
    findings: list[Finding]


@dataclass(frozen=True)
class Scored:
    """An entry with its records."""

    entry: Entry
    folder: Path
    records: Mapping[str, Record]
    profile: Profile | None = None
    cut_from: int | None = None  # the entry's number of examples, if these are only its first

    @classmethod
    def read(cls, folder: Path, with_profile: bool = True) -> "Scored":
        entry = Entry.read(folder / ENTRY_FILE)
        records = {name: Record.read(folder / name / RECORD_FILE) for name in entry.evaluations}
        profile = Profile.read(folder / PROFILE_FILE) if with_profile and (folder / PROFILE_FILE).exists() else None
        scored = cls(entry, folder, records, profile)
        if problem := next(scored._problems(), None):
            raise InputError(f"the entry in {folder} is damaged: {problem}")
        return scored

    def _problems(self) -> Iterator[str]:
        if self.folder.resolve().name != self.entry.name:
            yield f"its folder is not named {self.entry.name}"
        if not set(BOARD_PROTOCOLS) <= self.records.keys():
            yield f"it lacks one of {', '.join(BOARD_PROTOCOLS)}"
        main = self.main
        if self.profile and self.profile.model_sha256 != main.model.sha256:
            yield f"its {PROFILE_FILE} is of other weights"
        if any(n >= main.n for n in self.entry.heads):
            yield "it lists more first examples than it has"
        for name, record in self.records.items():
            heads = {main.n: main.data.sha256} | ({} if name in BOARD_PROTOCOLS else self.entry.heads)
            if name.partition("-")[0] != record.protocol:
                yield "a record is filed under another protocol"
            if (
                (record.model.sha256, record.threat) != (main.model.sha256, main.threat)
                or record.data.sha256 != heads.get(record.n)
                or record.labels != main.labels[: record.n]
            ):
                yield "its records differ in model, data or threat model"

    def head(self, n: int) -> "Scored":
        """The same outcomes on the first `n` examples, which must be among the entry's `heads`."""
        records = {name: head_of(record, n, self.entry.heads[n]) for name, record in self.records.items()}
        return replace(self, records=records, profile=None, cut_from=self.main.n)

    @property
    def main(self) -> Record:
        return self.records["adaptive"]

    @cached_property
    def robust(self) -> np.ndarray:
        """The best-known outcome: an example is robust if no evaluation broke it."""
        robust = self.main.robust
        for record in self.records.values():
            robust[: record.n] &= record.robust
        return robust

    @property
    def curve(self) -> list[tuple[float, float]]:
        """Robust accuracy by eps. What fell at one radius has fallen at every larger one."""
        own = [(0.0, self.main.clean_accuracy), (self.main.threat.eps, float(self.robust.mean()))]
        radii, accuracies = zip(*sorted(own + (self.profile.curve if self.profile else [])), strict=True)
        return list(zip(radii, np.minimum.accumulate(accuracies).tolist(), strict=True))

    @property
    def flags(self) -> list[str]:
        return sorted({flag for record in self.records.values() for flag in record.flags})

    @property
    def summary(self) -> str:
        flags = f"; FLAGGED: {', '.join(self.flags)}" if self.flags else ""
        return f"clean {self.main.clean_accuracy:.2%}, robust {self.robust.mean():.2%}{flags}"

    @property
    def board(self) -> str:
        """Entries are ranked together only on the same examples, threat model and protocol version."""
        return self.board_on(self.main.data.sha256)

    def board_on(self, data_sha256: str) -> str:
        return f"{data_sha256[:10]}-{self.main.threat.slug}-v{self.main.protocol_version}"
