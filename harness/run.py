"""One evaluation's ledger. Protocols hand it attacks, which it shards, resumes and has judged."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from harness.attacks.task import Attack, Task
from harness.ball import BALLS
from harness.cluster import Cluster
from harness.data import Data
from harness.draws import Draws, stable_hash
from harness.engine import Engine
from harness.evidence import Evidence
from harness.fast_copy import cost_per_image, fast_engine
from harness.image_store import ImageStore
from harness.journal import Block, Journal
from harness.judge import Judge
from harness.lanes import in_lanes
from harness.objectives import margin, without
from harness.probes import jitter
from harness.progress import progress
from harness.record import MISCLASSIFIED, masking
from harness.rows import choose
from harness.subject import seed_globally
from harness.threat import Threat

RIVALS = 9
EOT_DRAWS = 20
COPY_SAMPLE = 32
LONG_JOB = 4000  # passes per example, roughly
# Pixels per block. A block is what is held in memory at once, and what a kill can lose.
BLOCK_PIXELS = {"cpu": 2**22, "cuda": 2**25, "mps": 2**22}
BLOCK_BATCHES = 8


@dataclass
class Run:
    data: Data
    threat: Threat
    seed: int
    judge: Judge
    device: torch.device
    cluster: Cluster
    classes: int
    model: nn.Module  # as borrowed, for attacks that look inside it
    eot_draws: int = EOT_DRAWS
    evidence: Evidence | None = None
    # Measures margins in the judge's place, where the model's outputs hide how near an example is to falling.
    gauge: Engine | None = None
    journal: Journal | None = None
    flags: list[str] = field(default_factory=list)
    adversarial: ImageStore = field(default_factory=ImageStore)
    stages: int = 0
    repeats: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.meter = self.judge.engine.meter
        self.draws = Draws(self.data.keys).fork(self.seed)
        self.rivals = torch.zeros(len(self.data), 0, dtype=torch.long)

    def classify(self) -> None:
        """The clean pass."""

        def work(task: Task) -> Block:
            verdict = self.judge(task.ball.center, task.labels, task.draws)
            wrong = without(verdict.logits.nan_to_num(), task.labels)
            rivals = wrong.topk(min(RIVALS, wrong.shape[1] - 1)).indices
            invalid = verdict.logits.isnan().any(1) | verdict.logits.isposinf().any(1)
            return {
                "predictions": verdict.predictions,
                "margins": verdict.margins,
                "rivals": rivals,
                "invalid": invalid,
            }

        clean = self.collect("clean", torch.arange(len(self.data)), work)
        self.predictions, self.rivals, self.invalid = clean["predictions"], clean["rivals"], clean["invalid"]
        self.clean_margins, self.margins = clean["margins"], clean["margins"].clone()
        self.latest_margins = self.margins.clone()  # as the last attack left them; `margins` are the least of all
        self.standing = self.predictions == self.data.labels
        self.broken_by = [None if correct else MISCLASSIFIED for correct in self.standing.tolist()]

    def measure_with(self, gauge: Engine) -> None:
        """Start the survivors' margins afresh, on a view of the model."""

        def work(task: Task) -> Block:
            logits = gauge.logits(task.ball.center)
            rivals = without(logits, task.labels).topk(self.rivals.shape[1]).indices
            return {"margins": margin(logits, task.labels), "rivals": rivals}

        self.gauge, index = gauge, self.survivors
        clean = self.collect("gauge", index, work)
        self.rivals[index] = clean["rivals"]
        self.clean_margins[index] = self.margins[index] = self.latest_margins[index] = clean["margins"]

    @property
    def survivors(self) -> Tensor:
        return self.standing.nonzero().flatten()

    @property
    def masked(self) -> bool:
        return bool(masking(self.flags))

    @property
    def block_size(self) -> int:
        fits = max(BLOCK_PIXELS[self.device.type] // math.prod(self.data.shape), self.meter.batch_size)
        return min(fits, BLOCK_BATCHES * self.meter.batch_size)

    def seed_model(self, *purpose: object) -> None:
        seed_globally(stable_hash(self.seed, *purpose), self.device)

    def averaged(self, engine: Engine, images: Tensor) -> Engine:
        """For a random model, the engine that averages over its draws and aims well past the boundary."""
        if not self.judge.random:
            return engine
        self.seed_model("jitter")
        return replace(engine, repeats=self.eot_draws, noise=max(jitter(engine, images), engine.noise))

    def long_job_copy(self, among: Tensor, float32: bool = False) -> Engine:
        """A fast copy of the model, for thousands of passes on each of these examples."""
        exact, task = self.judge.engine, self.task(self.sample(among, COPY_SAMPLE, "views").sort().values)
        cost = cost_per_image(exact, task.ball.center[:1])
        return fast_engine(exact, self.model, task.ball.center, task.labels, cost, len(among), LONG_JOB, float32)

    def sample(self, among: Tensor, count: int, purpose: str) -> Tensor:
        """A seeded choice that does not depend on the order of the examples."""
        return among[self.draws[among].fork(purpose).keys.argsort(stable=True)[:count]]

    def task(self, index: Tensor) -> Task:
        images = self.data.images(index, self.device)
        labels, keys, rivals = (t[index].to(self.device) for t in (self.data.labels, self.draws.keys, self.rivals))
        return Task(BALLS[self.threat.norm](images, self.threat.eps), labels, Draws(keys), rivals, index, self.seed)

    def flag(self, *flags: str) -> None:
        self.flags += [flag for flag in flags if flag not in self.flags]

    def attack(self, name: str, attack: Attack, engine: Engine, among: Tensor | None = None) -> int:
        """Attack the survivors, or those among the given examples. Returns how many fell."""

        def work(task: Task) -> Block:
            points = in_lanes(engine, len(task), lambda lane, rows: attack(lane, task[rows].fork(name, repeat)))
            # A point that breaks the rules is judged as the clean image, and so breaks nothing.
            points = choose(task.ball.contains(points), points.nan_to_num(0, 0, 0), task.ball.center)
            verdict = self.judge(points, task.labels, task.draws)
            broken = verdict.predictions != task.labels
            margins = margin(self.gauge.logits(points), task.labels) if self.gauge else verdict.margins
            return {"margins": margins, "broken": broken, "found": points[broken]}

        repeat, self.repeats[name] = self.repeats[name], self.repeats[name] + 1
        before = len(self.adversarial)
        index = self.survivors if among is None else among[self.standing[among]]
        for block in self._sweep(name, index, work):
            self.latest_margins[block["index"]] = block["margins"]
            self.margins[block["index"]] = torch.fmin(self.margins[block["index"]], block["margins"])
            for example, image in zip(block["index"][block["broken"]].tolist(), block["found"], strict=True):
                self.standing[example], self.broken_by[example], self.adversarial[example] = (False, name, image)
        return len(self.adversarial) - before

    def collect(self, name: str, index: Tensor, work: Callable[[Task], Block]) -> Block:
        """The per-example tensors that `work` returns, for ascending `index`."""
        blocks = list(self._sweep(name, index, work))
        order = torch.cat([block["index"] for block in blocks]).argsort()
        return {key: torch.cat([block[key] for block in blocks])[order] for key in blocks[0] if key != "passes"}

    def _sweep(self, name: str, index: Tensor, work: Callable[[Task], Block]) -> Iterator[Block]:
        self.stages += 1
        stage, journal = f"{self.stages}-{name}", self.journal
        saved = journal.read(stage) if journal else iter(())
        with progress(name, len(index)) as advance:
            while len(index):
                blocks = self.cluster.from_leader(lambda: list(islice(saved, 1)))
                if not blocks:
                    blocks = [block for block in self.cluster.gather(self._next_block(index, work)) if block]
                    self.cluster.from_leader(partial(journal.append, stage, blocks) if journal else lambda: None)
                for block in blocks:
                    index = index[~torch.isin(index, block["index"])]
                    self.meter.forward += int(block["passes"][0])
                    self.meter.backward += int(block["passes"][1])
                    advance(len(block["index"]))
                    yield block

    def _next_block(self, index: Tensor, work: Callable[[Task], Block]) -> Block:
        """This process's next share of the work. Running out of memory halves the batch and tries again."""
        mine = index[self.cluster.rank :: self.cluster.size]
        forward, backward = self.meter.forward, self.meter.backward
        while len(mine):
            mine = mine[: self.block_size]
            self.seed_model(self.stages, int(self.draws.keys[mine[0]]))
            try:
                block = {key: tensor.cpu() for key, tensor in work(self.task(mine)).items()}
                passes = torch.tensor([self.meter.forward - forward, self.meter.backward - backward])
                return block | {"index": mine.clone(), "passes": passes}
            except (RuntimeError, MemoryError) as error:
                self.meter.halve_after(error, len(mine))
            finally:
                # The passes travel with the block, and are counted where blocks are merged.
                self.meter.forward, self.meter.backward = forward, backward
        return {}
