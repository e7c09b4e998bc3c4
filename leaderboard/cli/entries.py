"""submit, verify, profile and merge."""

import json
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from harness.errors import InputError, lookup
from harness.record import PROTOCOL_VERSIONS
from leaderboard.cli import options as o
from leaderboard.cli.subjects import card_of, one_threat, open_data, open_model
from leaderboard.entry import (
    BOARD_PROTOCOLS,
    ENTRY_FILE,
    Entry,
    Scored,
    check_outside_entries,
    checked_name,
    read_details,
)
from zoo.spec import ModelSpec

Text = Annotated[str | None, Option()]
Entries = Annotated[Path, Argument(metavar="DIR", help="An entry, or a folder of entries.")]
SHOWN_TIES = 10


def _announce(scored: Scored, as_json: bool) -> None:
    from leaderboard import store, table

    name, main = scored.entry.name, scored.main
    members = table.boards(store.read_entries(scored.folder.resolve().parent))[scored.board]
    rank = table.ranks(members)[[member.entry.name for member in members].index(name)]
    tied, robust = table.ties(members)[name], float(scored.robust.mean())
    if as_json:
        figures = {"n": main.n, "clean_accuracy": main.clean_accuracy, "robust_accuracy": robust, "flags": scored.flags}
        print(
            json.dumps(
                {
                    "name": name,
                    "folder": str(scored.folder),
                    **figures,
                    "rank": rank,
                    "entries": len(members),
                    "tied_with": tied,
                }
            )
        )
        return
    more = f" and {len(tied) - SHOWN_TIES} more" if len(tied) > SHOWN_TIES else ""
    print(f"{name}: {scored.summary}")
    print(f"rank {rank} of {len(members)} on {main.data.name}, {main.threat}, n={main.n}")
    print(f"statistically tied with: {', '.join(tied[:SHOWN_TIES]) or 'none'}{more}")
    print(f"the entry is in {scored.folder}")


@o.takes_model
def submit(
    spec: ModelSpec,
    name: Annotated[str, Option(help="The entry's name, and its folder's.")],
    source: o.DataSource = None,
    n: o.Count = None,
    image_size: o.ImageSize = None,
    classes: o.Classes = None,
    norm: o.Norm = None,
    eps: o.Eps = None,
    seed: o.Seed = 0,
    protocol: Annotated[list[str] | None, Option(help="A protocol to run beside the board's pgd and adaptive.")] = None,
    first: Annotated[int | None, Option(min=1, help="Run each --protocol on only the first so many examples.")] = None,
    results: o.Results = Path("results"),
    out: Annotated[Path | None, Option(help="Also save the adaptive result here, as a baseline.")] = None,
    weights_url: Annotated[
        str | None, Option(help="Where the weights are hosted. Without it, they go into the entry.")
    ] = None,
    entry_file: Annotated[Path | None, Option("--entry", help="A YAML or JSON file of the details below.")] = None,
    title: Text = None,
    paper: Text = None,
    paper_url: Text = None,
    authors: Text = None,
    venue: Text = None,
    architecture: Text = None,
    extra_data: Annotated[str | None, Option(help="none, synthetic or real.")] = None,
    notes: Text = None,
    claim: o.Claim = None,
    allow_chance: o.AllowChance = False,
    certify: o.Certify = False,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
    as_json: o.AsJson = False,
) -> None:
    """Check a model, measure it, and write an entry that is ready for a pull request."""
    card = card_of(spec)
    threat, protocols = (one_threat(card, norm, eps), list(dict.fromkeys([*BOARD_PROTOCOLS, *(protocol or ())])))
    for each in protocols:
        lookup(PROTOCOL_VERSIONS, each, "protocol")
    checked_name(name)
    if out:
        check_outside_entries(out)
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file, and the output must be a folder")
        if out.exists() and any(out.iterdir()) and not overwrite:
            raise InputError(f"{out} is not empty; choose another folder, or use --overwrite")
    given = {
        "title": title,
        "paper": paper,
        "paper_url": paper_url,
        "authors": authors,
        "venue": venue,
        "architecture": architecture,
        "extra_data": extra_data,
        "notes": notes,
    }
    known = (
        {"architecture": card.recipe.architecture, "extra_data": card.extra_data, "train_seconds": card.train_seconds}
        if card
        else {}
    )
    details = read_details(entry_file, given, {"architecture": spec.model.rpartition(":")[2]} | known)
    with o.chatter_to_stderr():
        from harness.cluster import Cluster
        from leaderboard.rebuilding import located
        from leaderboard.rehearsal import rehearse
        from leaderboard.submission import add_entry, portable

        cluster, data = Cluster.join(), open_data(spec, source, n, image_size, classes)
        loaded = open_model(spec, data)
        stored, files = portable(spec, loaded.weights, weights_url, config=loaded.config)
        rerun = ["epsboard", "evaluate", *located(stored, Path("results") / name).arguments()]
        settings = {
            "--data": data.source,
            "--n": len(data),
            "--image-size": image_size,
            "--classes": classes,
            "--norm": threat.norm,
            "--eps": threat.eps_text,
            "--seed": seed,
        }
        rerun += [word for option, value in settings.items() if value is not None for word in (option, str(value))]
        hardware = card.environment["hardware"] if card and card.train_seconds == details.train_seconds else ""
        entry = Entry(name=name, details=details, model=stored, hardware=hardware, rerun=rerun, evaluations=protocols)
        if stored.runs_code:
            cluster.from_leader(lambda: rehearse(stored, files, loaded.model, data.shape))
        scored = add_entry(
            results, entry, files, loaded.model, data,
            first=dict.fromkeys(protocols, first) if first else None,
            overwrite=overwrite, norm=threat.norm, eps=threat.eps, seed=seed, certify=certify,
            claimed_accuracy=o.parse_claim(claim), allow_chance=allow_chance, batch_size=batch_size,
        )  # fmt: skip
    if cluster.leads:
        if out:
            shutil.copytree(scored.folder / "adaptive", out, dirs_exist_ok=True)
        _announce(scored, as_json)


def _entries_in(folder: Path) -> list[Path]:
    paths = list(folder.glob(ENTRY_FILE)) or sorted(folder.glob(f"[!.]*/{ENTRY_FILE}"))
    if not paths:
        raise InputError(f"{folder} is neither an entry nor a folder of entries")
    return [path.parent for path in paths]


def verify(
    folder: Entries,
    source: o.DataSource = None,
    run_code: o.RunCode = False,
    seed: Annotated[int | None, Option(help="[default: a fresh one]")] = None,
    skip_weightless: Annotated[
        bool, Option("--skip-weightless", help="Let zoo rows whose weights are not shipped go unverified.")
    ] = False,
) -> None:
    """Check an entry's schema and hashes, replay its adversarial examples, and attack it again."""
    folders = _entries_in(folder)
    from leaderboard import verification

    failed = False
    for each in folders:
        with o.chatter_to_stderr():
            findings = verification.verify(each, source, run_code, seed)
        weightless = findings == [verification.WEIGHTLESS]
        verdict = "NOT VERIFIED" if weightless else "FAILED" if findings else "verified"
        print("\n".join([f"{each}: {verdict}", *(f"  {finding}" for finding in findings)]))
        failed |= bool(findings) and not (weightless and skip_weightless)
    raise Exit(int(failed))


def profile(folder: Entries, source: o.DataSource = None, run_code: o.RunCode = False) -> None:
    """Add accuracy at other radii and the masking checklist to an entry, for its page."""
    folders = _entries_in(folder)
    from leaderboard.profiles import add_profile

    for each in folders:
        with o.chatter_to_stderr():
            scored = add_profile(each, source, run_code)
        assert scored.profile
        fired = ", ".join(finding.test for finding in scored.profile.findings if finding.suspicious)
        curve = ", ".join(f"{accuracy:.1%} at {eps:.3g}" for eps, accuracy in scored.curve)
        print(f"{each}: {curve}; tests that fired: {fired or 'none'}")


def merge(
    folder: Annotated[Path, Argument(metavar="DIR", help="An entry.")],
    images: Annotated[Path, Argument(help="An npy, npz or torch file with an adversarial image for each example.")],
    source: o.DataSource = None,
    run_code: o.RunCode = False,
    as_json: o.AsJson = False,
) -> None:
    """Verify adversarial examples from another attack, and add them to an entry's best-known figure."""
    from leaderboard.store import read_entry

    scored = read_entry(folder)
    with o.chatter_to_stderr():
        from harness.data import data_of
        from harness.replay import read_images
        from leaderboard.rebuilding import check_may_run, rebuild
        from leaderboard.submission import merge_outside

        check_may_run(scored, run_code)
        data = data_of(scored.main, source)
        merged = merge_outside(folder, rebuild(scored, data), data, read_images(images))
    _announce(merged, as_json)
