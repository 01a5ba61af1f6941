"""The commands that draw images, or read a user's."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import pyro_eavae as ea
from pyro_eavae.cli.shell import FILE, FOLDER, device_option, out_of_range_option, range_option, seed_option
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.outputs import check_output, write_output
from pyro_eavae.threads import leaving_a_core_to_the_reader

if TYPE_CHECKING:
    from pyro_eavae.data.intensity import OutOfRange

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
    from pyro_eavae.report import kinds
    from pyro_eavae.report.mosaic import as_png, mosaic

    out = out or folder / "samples.png"
    if out.suffix.lower() != ".png":
        raise UsageError(f"--out must end in .png, and it is {out.name}.")
    check_output(out, kinds.SAMPLES)
    vae = ea.load(folder, device).vae
    with seeded(seed or 0):
        write_output(out, kinds.SAMPLES, as_png(mosaic(vae.sample(count, noise).numpy())))
    click.echo(f"Samples: {out}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=FILE, required=True, help="The CSV file, with one row per image.")
@click.option("--false-alarm-rate", "rate", type=float, default=0.05, show_default=True)
@click.option("--page", type=FILE, help="Also write an HTML page of the strangest images.")
@click.option("--maps", type=FOLDER, metavar="DIR", help="Also write a PNG per image of where its surprise lies.")
@click.option(
    "--outliers", multiple=True, metavar="PATH", help="Known outliers, for AUROC, AUPR and FPR at 95% recall."
)
@range_option
@out_of_range_option
@device_option
def score(
    folder: Path,
    paths: Sequence[str],
    out: Path,
    rate: float,
    page: Path | None,
    maps: Path | None,
    outliers: Sequence[str],
    intensity_range: tuple[float, float] | None,
    out_of_range: "OutOfRange | None",
    device: str,
) -> None:
    """Score files and folders, and flag the images that do not belong."""
    from pyro_eavae.report import kinds
    from pyro_eavae.report.exports import write_scores

    if page and page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--page must end in .html, and it is {page.name}.")
    if page and page.resolve() == out.resolve():
        raise UsageError("--out and --page name the same file.")
    if page:
        check_output(page, kinds.PAGE, [*paths, *outliers])
    run = ea.load(folder, device)
    with leaving_a_core_to_the_reader():
        tally = write_scores(run, paths, out, rate, intensity_range, out_of_range, outliers, maps)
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
    if maps:
        click.echo(f"Maps: {maps}")
    if page:
        from pyro_eavae.report.strangest import strangest_page

        write_output(page, kinds.PAGE, strangest_page(run, tally, rate, summary).html())
        click.echo(f"Page: {page}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=FILE, required=True, help="An .npz, .csv or .nc file.")
@click.option(
    "--refine", is_flag=True, help="Fit each image's posterior, starting from the guide's. Slower, and truer."
)
@range_option
@out_of_range_option
@device_option
def encode(
    folder: Path,
    paths: Sequence[str],
    out: Path,
    refine: bool,
    intensity_range: tuple[float, float] | None,
    out_of_range: "OutOfRange | None",
    device: str,
) -> None:
    """Export each image's posterior means and sds."""
    from pyro_eavae.report.exports import write_encodings

    codes = write_encodings(ea.load(folder, device), paths, out, intensity_range, out_of_range, refine)
    errors = codes["error"].values
    if (errors != "").all():
        raise EavaeError(f"No image could be encoded; {out} has the reasons. The first: {errors[0]}")
    pictures = codes["picture" if "picture" in codes else "path"].values
    failed = len(set(pictures[errors != ""]))
    patches = f" as {(errors == '').sum():,} patches" if "picture" in codes else ""
    click.echo(f"Encoded {len(set(pictures)) - failed:,} images{patches}; {failed:,} could not be read.")
    click.echo(f"Encodings: {out}")
