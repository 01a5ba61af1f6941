"""The commands that write a report."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import pyro_eavae as ea
from pyro_eavae.cli.shell import FOLDER, device_option, overwrite_option, print_report, root_option, seed_option
from pyro_eavae.errors import UsageError

LONGEST_NAME = 120  # characters of a default folder's name

runs_argument = click.argument("folders", nargs=-1, required=True, type=Path, metavar="RUN...")
out_option = click.option("--out", type=FOLDER, help="The report's folder. [default: under runs/]")
temperatures_option = click.option("--temperatures", type=int, help="Annealing steps for log p(x). [default: 20]")
figure_format_option = click.option(
    "--figure-format", type=click.Choice(["svg", "pdf", "png"]), default="svg", show_default=True, help="Of figures/."
)
substitute_option = click.option(
    "--substitute",
    multiple=True,
    metavar="NAME=PATH",
    help="Data to stand in for chestmnist; in reproduce, also for chestmnist-64 or patches.",
)


def report_command(function: Callable[..., None]) -> click.Command:
    """A command that opens runs and writes a report, with the options that all of those have."""
    return click.command()(out_option(overwrite_option(figure_format_option(root_option(device_option(function))))))


@report_command
@runs_argument
@click.option("--only", multiple=True, help="Experiments by name or number, such as 1,3 or morphing.")
@substitute_option
def analyze(
    folders: Sequence[Path], out: Path | None, substitute: Sequence[str], root: str | None, device: str, **options: Any
) -> None:
    """Run the paper's experiments on runs, side by side."""
    out = out or _default_out("analyze", folders)
    report = ea.analyze(_open(folders, root, device), out, substitutes=_substitutes(substitute), **options)
    print_report(report, out, [reading for section in report.sections for reading in section.readings()])


@report_command
@runs_argument
@click.option("--images", type=int, help="Test observations to use. [default: 500, or fewer if they are costly]")
@temperatures_option
@seed_option
def compare(folders: Sequence[Path], out: Path | None, **options: Any) -> None:
    """Say which of some runs, or of a sweep's, is better, by how much, and how surely."""
    out = out or _default_out("compare", folders)
    print_report(ea.compare(folders, out, **options), out)


@report_command
@runs_argument
@click.option("--images", type=int, help="Test observations to check. [default: 200, or fewer of large ones]")
@click.option("--replicates", type=int, help="[default: 200]")
@click.option("--refine/--no-refine", default=None, help="[default: refine unless the guide passed its check]")
@temperatures_option
@seed_option
def ppc(folders: Sequence[Path], out: Path | None, root: str | None, device: str, **options: Any) -> None:
    """Prior and posterior predictive checks, and a ranking by held-out log p(x)."""
    out = out or _default_out("ppc", folders)
    report = ea.ppc(_open(folders, root, device), out, **options)
    print_report(report, out, [f"Prior check, {reading}" for reading in report["prior"].readings()])


@report_command
@click.argument("folder", type=Path, metavar="RUN")
@click.option("--refine", is_flag=True, help="Audit the refined posterior, and not the guide.")
@click.option("--images", type=int, help="Test observations to audit. [default: 200 small ones, otherwise 20]")
@click.option("--draws", type=int, help="Draws per chain. [default: 300]")
@click.option("--chains", type=int, help="[default: 4]")
@click.option("--nuts-images", type=int, help="Observations on which Pyro's NUTS checks the sampler. [default: 2]")
@seed_option
def audit(folder: Path, out: Path | None, root: str | None, device: str, **options: Any) -> None:
    """Compare a run's guide with MCMC on the model."""
    out = out or _default_out("audit-refined" if options["refine"] else "audit", [folder])
    print_report(ea.audit(_open([folder], root, device)[0], out, **options), out)


@click.command()
@click.option("--out", type=FOLDER, default="runs/reproduction", show_default=True)
@click.option("--preset", type=click.Choice(["quick", "long", "paper"]), default="quick", show_default=True)
@click.option("--only", multiple=True, help="Studies such as mnist, and experiments by name or number.")
@click.option("--seeds", default="1", show_default=True, help="How many, or a list such as 0,1,2.")
@click.option("--jobs", type=int, help="How many runs train at once, as in sweep.")
@click.option("--steps", type=int, help="Cut every run to this many steps, for a dry run.")
@overwrite_option
@figure_format_option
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
    print_report(report, out, [*claims, "Our own measurements, not counted:", *extras] if extras else claims)


def _line(row: dict[str, Any]) -> str:
    return f"{row['verdict'] or '':>13}  {row['study']}, {row['model']}: {row['claim']}: {row['ours']}"


def _open(folders: Sequence[Path], root: str | None, device: str) -> list["ea.Run"]:
    from pyro_eavae.runs.run import load_shared_data

    runs = [ea.load(folder, device) for folder in folders]
    load_shared_data(runs, root)
    return runs


def _default_out(command: str, folders: Sequence[Path]) -> Path:
    return Path("runs", "-".join([command, *(folder.resolve().name for folder in folders)])[:LONGEST_NAME])


def _substitutes(texts: Sequence[str]) -> dict[str, str]:
    pairs = {name: path for name, _, path in (text.partition("=") for text in texts)}
    if not all(pairs.values()):
        raise UsageError("--substitute takes a name and a path, such as chestmnist=FILE.")
    return pairs
