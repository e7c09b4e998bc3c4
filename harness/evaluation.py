"""`evaluate`: from a model and data to a verified result."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness import preflight
from harness.attacks.task import Task
from harness.ball import ABSOLUTE_SLACK, LinfBall
from harness.bounds import margin_bounds
from harness.calling import engine_for
from harness.cluster import Cluster
from harness.data import Data, as_data
from harness.engine import Engine
from harness.errors import InputError, lookup
from harness.fast_copy import Cost, cost_per_image, fast_engine, fitting_batch_size
from harness.hardware import environment, keep_freed_memory, usable_device
from harness.identity import Identity, Options
from harness.journal import Block
from harness.judge import Judge
from harness.objectives import without
from harness.observing import observe
from harness.out_folder import OutFolder
from harness.probes import jitter, probe
from harness.protocols import PROTOCOLS
from harness.record import PROTOCOL_VERSIONS, Audit, ModelInfo, Record
from harness.replay import Replay, fingerprint, replay_on
from harness.result import Result
from harness.run import EOT_DRAWS, Run
from harness.statistics import interval
from harness.storage import claim_folder
from harness.subject import Model, as_module, device_of, seed_globally, weights_sha256
from harness.threat import Threat

PROBE_SAMPLE = 24


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: str = "Linf",
    eps: float | str = "8/255",
    protocol: str = "adaptive",
    seed: int = 0,
    *,
    replay: Replay | None = None,
    surrogate: Model | None = None,
    eot_draws: int = EOT_DRAWS,
    certify: bool = False,
    claimed_accuracy: float | None = None,
    allow_chance: bool = False,
    out: Path | str | None = None,
    overwrite: bool = False,
    device: torch.device | str | None = None,
    batch_size: int | None = None,
    cluster: Cluster | None = None,
) -> Result:
    """Attack `model`, a map from images in [0, 1] to logits, and return what was verified.

    `images` is an NCHW array beside `labels`, or alone a Dataset, a DataLoader or a `harness.data.Data`.
    `replay` holds adversarial images to verify first. `surrogate` lends its gradients to a transfer attack.
    `eot_draws` is the number of passes over which each gradient of a random model is averaged.
    `certify` adds interval bounds. With `out`, the result is saved in that folder and a killed run resumes from it.
    `overwrite` lets it replace what is there: other work, or a stronger result.
    Under torchrun, every process makes the same call and gets the same result.
    """
    started = time.perf_counter()
    threat, plan = Threat.parse(norm, eps), lookup(PROTOCOLS, protocol, "protocol")
    if certify and threat.norm != "Linf":
        raise InputError(f"certified bounds are for Linf, not {threat.norm}")
    if surrogate is not None and protocol != "adaptive":
        raise InputError("only the adaptive protocol uses a surrogate")
    if not isinstance(eot_draws, Integral) or eot_draws < 1:
        raise InputError(f"the number of EOT draws must be a whole number, 1 or more, not {eot_draws!r}")
    data = as_data(images, labels)
    with ExitStack() as stack:
        run, net, cost = stack.enter_context(prepared(model, data, threat, seed, device, batch_size, cluster))
        run.eot_draws = int(eot_draws)
        preflight.check_clean(run, claimed_accuracy, allow_chance)
        certified = _certify(run, net) if certify else None
        guide = None if surrogate is None else stack.enter_context(guiding(surrogate, run))
        if isinstance(replay, Mapping) and not replay:
            replay = None
        options = Options(
            replay=None if replay is None else fingerprint(replay),
            surrogate=None if surrogate is None or guide is None else _surrogate_sha256(surrogate, guide, run),
            eot_draws=run.eot_draws if run.judge.random else None,
            certify=bool(certify),
        )
        identity = _identity(run, protocol, options)
        folder = None if out is None else _claim(Path(out), run, identity, overwrite, stack)

        engine = search_engine(run, net, cost, plan.passes)
        if replay is not None:
            replay_on(run, replay)
        audit = plan.run(run, engine, guide and guide.forward) if threat.eps and len(run.survivors) else None
        if known := run.cluster.from_leader(lambda: folder and folder.known_examples(data, run.standing.numpy())):
            replay_on(run, known)
        if certified is not None and (certified & ~run.standing).any():
            raise AssertionError("an attack broke a certified example, so the bounds are unsound")

        result = Result(_record(run, identity, audit, certified, time.perf_counter() - started), data, run.adversarial)
        run.cluster.from_leader(lambda: folder.finish(result) if folder else None)
        return result


@contextmanager
def prepared(
    model: Model,
    data: Data,
    threat: Threat,
    seed: int,
    device: torch.device | str | None = None,
    batch_size: int | None = None,
    cluster: Cluster | None = None,
) -> Iterator[tuple[Run, nn.Module, Cost]]:
    """Borrow the model, check that it fits the data, and classify the clean images."""
    net = as_module(model)
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the batch size must be 1 or more, not {batch_size}")
    threat.check_fits(data.pixels[0].numel())
    place = usable_device(device or device_of(net, data.pixels.device))
    keep_freed_memory()
    few = _few(data, place)
    with engine_for(net, few, guesses=(batch_size, len(data))) as engine:
        seed_globally(seed, place)
        classes = preflight.count_classes(engine, few[:1], data)
        cost = cost_per_image(engine, few[:1])
        engine.meter.batch_size = batch_size or fitting_batch_size(cost, place)
        random = jitter(engine, few) > 0
        if not random:
            preflight.check_independent(engine, few)
        run = Run(data, threat, seed, Judge(engine, random), place, cluster or Cluster.join(), classes, net)
        if run.cluster.size > 1 and len(set(run.cluster.gather((data.sha256, weights_sha256(net), threat, seed)))) > 1:
            raise InputError(
                "the processes differ in model, data, threat model or seed; pass cluster=Cluster() to work alone"
            )
        run.classify()
        yield run, net, cost


def guiding(surrogate: Model, run: Run) -> AbstractContextManager[Engine]:
    """Borrow the model that lends its gradients."""
    return engine_for(as_module(surrogate), _few(run.data, run.device))


def _few(data: Data, device: torch.device) -> Tensor:
    return data.images(data.keys.argsort(stable=True)[:4], device)


def search_engine(run: Run, net: nn.Module, cost: Cost, passes: int) -> Engine:
    """Probe for masking, and choose what to search on. Only a healthy model is searched through a fast copy."""
    exact = run.judge.engine
    if not len(run.survivors):
        return exact
    sample = run.task(run.sample(run.survivors, PROBE_SAMPLE, "probe"))
    run.seed_model("probe")
    run.flag(*probe(exact, sample, run.judge.random))
    if run.masked or not passes:
        return run.averaged(exact, sample.ball.center)
    return fast_engine(exact, net, sample.ball.center, sample.labels, cost, len(run.survivors), passes)


def _certify(run: Run, net: nn.Module) -> Tensor:
    def work(task: Task) -> Block:
        run.meter.forward += 2 * len(task)
        with torch.no_grad():
            bounds = margin_bounds(net, LinfBall(task.ball.center, task.ball.radius + ABSOLUTE_SLACK), task.labels)
        return {"least": -without(-bounds, task.labels).amax(1)}

    return run.collect("certify", torch.arange(len(run.data)), work)["least"] > run.judge.engine.noise


def _identity(run: Run, protocol: str, options: Options) -> Identity:
    return Identity(
        weights=weights_sha256(run.model),
        function=observe(run.model, run.judge.engine, _few(run.data, run.device), run.judge.random),
        data=run.data.sha256,
        threat=run.threat,
        protocol=protocol,
        protocol_version=PROTOCOL_VERSIONS[protocol],
        seed=run.seed,
        options=options,
    )


def _surrogate_sha256(surrogate: Model, engine: Engine, run: Run) -> str:
    net = as_module(surrogate)
    function = observe(net, engine, _few(run.data, run.device), random=True)
    return hashlib.sha256((weights_sha256(net) + function.sha256).encode()).hexdigest()


def _claim(out: Path, run: Run, identity: Identity, overwrite: bool, stack: ExitStack) -> OutFolder | None:
    """The leader alone gets the folder, but every process hears if it is refused."""
    folder = None

    def take() -> None:
        nonlocal folder
        stack.enter_context(claim_folder(out))
        folder = OutFolder(out, identity, run.predictions.tolist(), overwrite)
        run.journal = folder.journal

    run.cluster.from_leader(take)
    return folder


def _record(run: Run, identity: Identity, audit: Audit | None, certified: Tensor | None, seconds: float) -> Record:
    data, n, robust = run.data, len(run.data), int(run.standing.sum())
    parameters = sum(weight.numel() for weight in run.model.parameters())
    return Record(
        protocol=identity.protocol,
        protocol_version=identity.protocol_version,
        threat=identity.threat,
        seed=identity.seed,
        options=identity.options,
        model=ModelInfo(sha256=identity.weights, parameters=parameters, classes=run.classes),
        function=identity.function,
        data=data.info,
        n=n,
        clean_accuracy=int((run.predictions == data.labels).sum()) / n,
        robust_accuracy=robust / n,
        robust_interval=interval(robust, n),
        certified_accuracy=None if certified is None else int(certified.sum()) / n,
        flags=run.flags,
        evidence=run.evidence,
        audit=audit,
        forward_passes=run.meter.forward,
        backward_passes=run.meter.backward,
        seconds=round(seconds, 3),
        environment=environment(run.device) | {"processes": str(run.cluster.size)},
        labels=data.labels.tolist(),
        predictions=run.predictions.tolist(),
        broken_by=run.broken_by,
        certified=None if certified is None else certified.tolist(),
    )
