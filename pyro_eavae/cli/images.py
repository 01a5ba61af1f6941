"""The commands that draw images, or read a user's."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click

import pyro_eavae as ea
from pyro_eavae.cli import shell
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import Outputs, locked
from pyro_eavae.threads import leaving_a_core_to_the_reader

run_argument = click.argument("folder", type=Path, metavar="RUN")
paths_argument = click.argument("paths", nargs=-1, required=True, metavar="PATH...")


@click.command()
@run_argument
@click.option("--out", type=shell.FILE, help="The PNG file. [default: RUN/samples.png]")
@click.option("--count", type=click.IntRange(1, 1024), default=64, show_default=True, help="How many to draw.")
@click.option("--noise", is_flag=True, help="Add the likelihood's noise to the mean images.")
@shell.seed_option
@shell.overwrite_option
@shell.device_option
def sample(
    folder: Path, out: Path | None, count: int, noise: bool, seed: int | None, overwrite: bool, device: str
) -> None:
    """Draw images from a run's model, as a PNG grid. Vectors are drawn as its rows, and classes take turns."""
    from pyro_eavae.devices import seeded
    from pyro_eavae.report.mosaic import as_png, mosaic

    out = out or folder / "samples.png"
    _require_suffix("--out", out, ".png")
    vae = ea.load(folder, device).vae
    outputs = Outputs(["sample", vae, count, noise, seed or 0], overwrite=overwrite)
    outputs.check(out)
    classes = list(islice(cycle(vae.architecture.classes), count)) or None
    with seeded(seed or 0):
        x = vae.sample(count, noise, covariates=classes).numpy()
    outputs.write(out, as_png(mosaic(x[None, None] if x.ndim == 2 else x)))
    click.echo(f"Samples: {out}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=shell.FILE, required=True, help="The CSV file, with one row for each image.")
@click.option("--false-alarm-rate", "rate", default=0.05, show_default=True, help="The share of normal images to flag.")
@click.option("--page", type=shell.FILE, help="Also write an HTML page of the top outliers.")
@click.option("--maps", type=shell.FOLDER, metavar="DIR", help="Also write a PNG map of where each image is unusual.")
@click.option("--outliers", multiple=True, metavar="PATH", help="Known outliers, to measure the AUROC against.")
@shell.overwrite_option
@shell.range_option
@shell.out_of_range_option
@shell.device_option
def score(
    folder: Path,
    paths: Sequence[str],
    out: Path,
    rate: float,
    page: Path | None,
    maps: Path | None,
    outliers: Sequence[str],
    overwrite: bool,
    device: str,
    **reading: Any,
) -> None:
    """Score files and folders, and flag the images, or a table's rows, that do not belong."""
    import pandas as pd

    from pyro_eavae.api.score import score_chunks
    from pyro_eavae.data.pictures import find_files
    from pyro_eavae.report.exports import save_csv
    from pyro_eavae.report.outliers import MapFolder, most_unusual, top_outliers_page
    from pyro_eavae.runs.chunks import prepared_chunks

    if page:
        _require_suffix("--page", page, ".html", ".htm")
        if page.resolve() == out.resolve():
            raise UsageError("--out and --page name the same file.")
    run, known = ea.load(folder, device), find_files(outliers)
    known_paths = set(map(os.path.realpath, known))
    others = [file for file in find_files(paths) if os.path.realpath(file) not in known_paths]
    origin = ["score", run.vae, sorted(run.detector.items()), rate, sorted(known_paths), sorted(reading.items())]
    outputs = Outputs(origin, others + known, overwrite)
    outputs.check(out, *([page] if page else []))
    map_folder = MapFolder(run, maps, others + known, outputs) if maps else None
    tables, top = [], list[Any]()
    with locked(maps) if maps else nullcontext(), leaving_a_core_to_the_reader(), outputs.writing(out) as scratch:
        scratch.touch()  # a folder that cannot be written fails before the long work
        for files, is_known in ((others, False), (known, True)):
            for table, scored in score_chunks(run, prepared_chunks(run, files, **reading), rate) if files else ():
                tables.append(table.assign(known_outlier=is_known) if known else table)
                top = most_unusual(top + scored)
                if map_folder:
                    map_folder.add(scored)
        table = pd.concat(tables)
        save_csv(table if run.vae.architecture.data_schema.columns else table.drop(columns="index"), scratch)

    errors = [f"{path}: {error}" for path, error in zip(table["path"], table["error"]) if error]
    if not (count := len(table) - len(errors)):
        raise EavaeError(f"No image could be scored; {out} has the reasons. {errors[0]}")
    flagged = table["flagged"].sum()
    lines = [f"Scored {count:,} {_noun(run)} and flagged {flagged:,}, at a false-alarm rate of {rate:g}."]
    if errors:
        lines.append(f"{len(errors):,} could not be read: see the error column.")
    if outliers:
        metrics = ea.outlier_metrics(
            *(table["outlier_score"][table["known_outlier"] == each] for each in (False, True))
        )
        lines.append("AUROC {auroc:.4f}, AUPR {aupr:.4f}, FPR at 95% recall {fpr_at_95_recall:.4f}.".format(**metrics))
    first_error = [f"The first error is {errors[0]}"] if errors else []  # it has a path, so it stays off the page
    click.echo("\n".join([*lines, *first_error, f"Scores: {out}", *([f"Maps: {maps}"] if maps else [])]))
    if map_folder and map_folder.failures:
        warn(f"{len(map_folder.failures):,} of the maps could not be written. {map_folder.failures[0]}")
    if page:
        outputs.write(page, top_outliers_page(run, top, rate, lines).html())
        click.echo(f"Page: {page}")


@click.command()
@run_argument
@paths_argument
@click.option("--out", type=shell.FILE, required=True, help="An .npz, .csv or .nc file.")
@click.option(
    "--refine/--no-refine",
    default=None,
    help="Always refine, or give the guide's quicker answer. [default: refine where the guide may be wrong]",
)
@shell.overwrite_option
@shell.range_option
@shell.out_of_range_option
@shell.device_option
def encode(folder: Path, paths: Sequence[str], out: Path, overwrite: bool, device: str, **options: Any) -> None:
    """Export each image's posterior means and sds."""
    from pyro_eavae.data.pictures import find_files
    from pyro_eavae.report.exports import ENCODING_WRITERS

    _require_suffix("--out", out, *ENCODING_WRITERS)
    run, files = ea.load(folder, device), find_files(paths)
    outputs = Outputs(["encode", run.vae, sorted(options.items())], files, overwrite)
    outputs.check(out)
    codes = ea.encode(run, files, **options)
    with outputs.writing(out) as scratch:
        ENCODING_WRITERS[out.suffix.lower()](codes, scratch)

    errors = codes["error"].values
    if (errors != "").all():
        raise EavaeError(f"No image could be encoded; {out} has the reasons. The first: {errors[0]}")
    pictures = codes["picture" if "picture" in codes else "path"].values
    failed = len(set(pictures[errors != ""]))
    patches = f" as {(errors == '').sum():,} patches" if "picture" in codes else ""
    click.echo(f"Encoded {len(set(pictures)) - failed:,} {_noun(run)}{patches}; {failed:,} could not be read.")
    click.echo(f"Encodings: {out}")


def _noun(run: "ea.Run") -> str:
    return "vectors" if run.preparation.kind == "vectors" else "images"


def _require_suffix(option: str, path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{option} must end in {' or '.join(suffixes)}, and it is {path.name}.")
