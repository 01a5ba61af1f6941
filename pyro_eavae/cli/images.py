"""The commands that draw images, or read a user's."""

from collections.abc import Sequence
from pathlib import Path

import click

import pyro_eavae as ea
from pyro_eavae.atomic import write_atomically
from pyro_eavae.cli.shell import FILE, device_option, range_option, seed_option
from pyro_eavae.errors import EavaeError, UsageError

run_argument = click.argument("folder", type=Path, metavar="RUN")
paths_argument = click.argument("paths", nargs=-1, required=True, metavar="PATH...")


@click.command()
@run_argument
@click.option("--out", type=FILE, help="[default: RUN/samples.png]")
@click.option("--count", type=click.IntRange(1, 1024), default=64, show_default=True)
@click.option("--noise", is_flag=True, help="Add the likelihood's noise to the mean images.")
@seed_option
@device_option
def sample(folder: Path, out: Path | None, count: int, noise: bool, seed: int | None, device: str) -> None:
    """Draw images from a run's model, as a PNG grid."""
    from pyro_eavae.devices import seeded
    from pyro_eavae.report.mosaic import as_png, mosaic

    out = out or folder / "samples.png"
    if out.suffix.lower() != ".png":
        raise UsageError(f"--out must end in .png, and it is {out.name}.")
    vae = ea.load(folder, device).vae
    with seeded(seed or 0):
        write_atomically(out, as_png(mosaic(vae.sample(count, noise).numpy())))
    click.echo(f"Samples: {out}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=FILE, required=True, help="The CSV file, with one row per image.")
@click.option("--false-alarm-rate", "rate", type=float, default=0.05, show_default=True)
@click.option("--page", type=FILE, help="Also write an HTML page of the strangest images.")
@click.option(
    "--outliers", multiple=True, metavar="PATH", help="Known outliers, for AUROC, AUPR and FPR at 95% recall."
)
@range_option
@device_option
def score(
    folder: Path,
    paths: Sequence[str],
    out: Path,
    rate: float,
    page: Path | None,
    outliers: Sequence[str],
    intensity_range: tuple[float, float] | None,
    device: str,
) -> None:
    """Score files and folders, and flag the images that do not belong."""
    from pyro_eavae.report.exports import write_scores

    if page and page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--page must end in .html, and it is {page.name}.")
    run = ea.load(folder, device)
    tally = write_scores(run, paths, out, rate, intensity_range, outliers)
    if not tally.scored:
        raise EavaeError(f"No image could be scored; {out} has the reasons. {tally.first_error}")
    summary = [f"Scored {tally.scored:,} images and flagged {tally.flagged:,}, at a false-alarm rate of {rate:g}."]
    if tally.errors:
        summary.append(f"{tally.errors:,} could not be read: see the error column. The first is {tally.first_error}")
    if outliers:
        metrics = ea.outlier_metrics(tally.scores[False], tally.scores[True])
        summary.append(
            "AUROC {auroc:.4f}, AUPR {aupr:.4f}, FPR at 95% recall {fpr_at_95_recall:.4f}.".format(**metrics)
        )
    click.echo("\n".join([*summary, f"Scores: {out}"]))
    if page:
        from pyro_eavae.report.strangest import strangest_page

        write_atomically(page, strangest_page(run, tally, rate, summary).html())
        click.echo(f"Page: {page}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=FILE, required=True, help="An .npz, .csv or .nc file.")
@range_option
@device_option
def encode(
    folder: Path, paths: Sequence[str], out: Path, intensity_range: tuple[float, float] | None, device: str
) -> None:
    """Export each image's posterior means and sds."""
    from pyro_eavae.report.exports import write_encodings

    errors = write_encodings(ea.load(folder, device), paths, out, intensity_range)["error"].values
    failed = int((errors != "").sum())
    if failed == len(errors):
        raise EavaeError(f"No image could be encoded; {out} has the reasons. The first: {errors[0]}")
    click.echo(f"Encoded {len(errors) - failed:,} images; {failed:,} could not be read.\nEncodings: {out}")
