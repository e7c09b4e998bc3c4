"""A study as it is stored: one of the review's phenomena, measured."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import pandas as pd
from pydantic import AfterValidator, Field, JsonValue, model_validator

from harness.record import DataInfo, Finding
from harness.storage import Document, Frozen
from harness.threat import Threat

STUDIES_FOLDER = "_studies"  # no entry's name can start with a sign
Topic = Literal["claims", "masking", "overfitting", "tradeoff", "transfer", "soups"]
TOPICS = get_args(Topic)
Accuracy = Annotated[float, Field(ge=0, le=1)]
Verdict = Literal["supported", "contradicted", "undecided"]


class Effect(Frozen):
    """A claim of the review, as the first row's robust accuracy less the second's."""

    claim: str
    rows: tuple[str, str]
    seeds: tuple[int, int]
    effect: float
    interval: tuple[float, float]
    cost: float | None  # the first row's FLOPs as a share of the second's, where the claim is about them
    verdict: Verdict

    @property
    def cells(self) -> dict[str, str]:
        """As every table shows it."""
        return {
            "Claim": self.claim,
            "Compared": " less ".join(self.rows),
            "Seeds": ", ".join(map(str, self.seeds)),
            "Points": f"{100 * self.effect:+.1f}",
            "95% interval": " to ".join(f"{100 * end:+.1f}" for end in self.interval),
            "Cost": "" if self.cost is None else f"{self.cost:.0%}",
            "Verdict": self.verdict,
        }


class Study(Document):
    # Format 1 lacks the topic `claims` and its fields.
    format: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = 2  # type: ignore[assignment]
    topic: Topic
    scale: str
    settings: dict[str, JsonValue]  # where its models differ from their recipes
    trained_on: str
    data: DataInfo
    n: int
    threats: list[Threat] = Field(min_length=1)
    environment: dict[str, str]
    rerun: list[str]
    accuracies: dict[str, dict[str, Accuracy]] = Field(min_length=1)  # by row, then by column
    flags: dict[str, list[str]] = Field(default_factory=dict)  # by row, with the alarms of its training
    logs: dict[str, list[dict[str, float]]] = Field(default_factory=dict)
    findings: dict[str, list[Finding]] = Field(default_factory=dict)
    # Of `claims` alone. The correlation is Spearman's with Table 1, where all its rows were measured.
    effects: list[Effect] = Field(default_factory=list)
    rank_correlation: float | None = None

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if len({tuple(row) for row in self.accuracies.values()}) > 1:
            raise ValueError("the rows of accuracies differ in their columns")
        return self

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame.from_dict(self.accuracies, "index")


def study_path(results: Path, topic: str) -> Path:
    return results / STUDIES_FOLDER / f"{topic}.json"


def read_studies(results: Path) -> list[Study]:
    paths = (study_path(results, topic) for topic in TOPICS)
    return [Study.read(path) for path in paths if path.exists()]
