"""The commands that write a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import pyro_eavae as ea
from pyro_eavae.cli.shell import FOLDER, device_option, root_option, seed_option
from pyro_eavae.errors import UsageError

runs_argument = click.argument("folders", nargs=-1, required=True, type=Path, metavar="RUN...")
out_option = click.option("--out", type=FOLDER, help="The report's folder. [default: under runs/]")
substitute_option = click.option(
    "--substitute",
    multiple=True,
    metavar="NAME=PATH",
    help="Data to stand in for chestmnist, chestmnist-64 or patches.",
)


@click.command()
@runs_argument
@out_option
@click.option("--only", multiple=True, help="Experiments by name or number, such as 1,3 or morphing.")
@substitute_option
@root_option
@device_option
def analyze(
    folders: Sequence[Path],
    out: Path | None,
    only: Sequence[str],
    substitute: Sequence[str],
    root: str | None,
    device: str,
) -> None:
    """Run the paper's experiments on runs, side by side."""
    out = out or _default_out("analyze", folders)
    report = ea.analyze(_open(folders, root, device), out, only=only, substitutes=_substitutes(substitute))
    _print(report, out, [reading for section in report.sections for reading in section.readings()])


@click.command()
@runs_argument
@out_option
@click.option("--images", type=int, help="Test images to check. [default: 200, or fewer of large ones]")
@click.option("--replicates", type=int, help="[default: 200]")
@click.option("--temperatures", type=int, help="Annealing steps for log p(x). [default: 20]")
@seed_option
@root_option
@device_option
def ppc(folders: Sequence[Path], out: Path | None, root: str | None, device: str, **options: Any) -> None:
    """Prior and posterior predictive checks, and a ranking by held-out log p(x)."""
    out = out or _default_out("ppc", folders)
    report = ea.ppc(_open(folders, root, device), out, **options)
    _print(report, out, [f"Prior check, {reading}" for reading in report["prior"].readings()])


@click.command()
@click.argument("folder", type=Path, metavar="RUN")
@out_option
@click.option("--refine", is_flag=True, help="Audit the posterior that is refined image by image, not the guide.")
@click.option("--images", type=int, help="Test images to audit. [default: 200 small patches, otherwise 20]")
@click.option("--draws", type=int, help="Draws per chain. [default: 300]")
@click.option("--chains", type=int, help="[default: 4]")
@click.option("--nuts-images", type=int, help="Images on which Pyro's NUTS checks the sampler. [default: 2]")
@seed_option
@root_option
@device_option
def audit(folder: Path, out: Path | None, root: str | None, device: str, **options: Any) -> None:
    """Compare a run's guide with its true posterior."""
    out = out or _default_out("audit", [folder])
    _print(ea.audit(_open([folder], root, device)[0], out, **options), out)


@click.command()
@click.option("--out", type=FOLDER, default="runs/reproduction", show_default=True)
@click.option("--preset", type=click.Choice(["quick", "long", "paper"]), default="quick", show_default=True)
@click.option("--only", multiple=True, help="Studies such as mnist, and experiments by name or number.")
@click.option("--seeds", default="1", show_default=True, help="How many, or a list such as 0,1,2.")
@click.option("--steps", type=int, help="Cut every run to this many steps, for a dry run.")
@substitute_option
@root_option
@device_option
def reproduce(out: Path, seeds: str, substitute: Sequence[str], **options: Any) -> None:
    """Train what is missing, redo the paper, and judge each claim."""
    try:
        chosen = [int(seed) for seed in seeds.split(",") if seed] if "," in seeds else int(seeds)
    except ValueError:
        raise UsageError(f"--seeds takes a count, or a list such as 0,1,2 (got {seeds!r}).") from None
    report = ea.reproduce(out, seeds=chosen, substitutes=_substitutes(substitute), **options)
    claims, extras = ([_line(row) for row in report.facts[kind] if row["ours"]] for kind in ("claims", "extras"))
    _print(report, out, [*claims, "Our own measurements, not counted:", *extras] if extras else claims)


def _line(row: dict[str, Any]) -> str:
    return f"{row['verdict'] or '':>13}  {row['study']}, {row['model']}: {row['claim']}: {row['ours']}"


def _open(folders: Sequence[Path], root: str | None, device: str) -> list["ea.Run"]:
    runs = [ea.load(folder, device) for folder in folders]
    for run in runs:
        run.load_data(root)
    return runs


def _default_out(command: str, folders: Sequence[Path]) -> Path:
    return Path("runs", "-".join([command, *(folder.resolve().name for folder in folders)])[:120])


def _substitutes(texts: Sequence[str]) -> dict[str, str]:
    pairs = {name: path for name, _, path in (text.partition("=") for text in texts)}
    if not all(pairs.values()) or set(pairs) - {"chestmnist", "chestmnist-64", "patches"}:
        raise UsageError("--substitute takes chestmnist=FILE, chestmnist-64=FILE or patches=NAME|PATH.")
    return pairs


def _print(report: "ea.Report", out: Path, details: Sequence[str] = ()) -> None:
    for line in [str(report), *details, *report.skipped, f"Report: {out / 'report.html'}"]:
        click.echo(line)
