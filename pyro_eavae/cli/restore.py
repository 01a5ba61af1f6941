"""The command that restores noisy and damaged pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pyro_eavae.cli.reports import figure_format_option
from pyro_eavae.cli.shell import FOLDER, device_option, overwrite_option, seed_option
from pyro_eavae.files import PAGE_FILE


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", type=FOLDER, required=True, help="For the pictures, their sds, the page and the run.")
@click.option("--run", type=Path, metavar="RUN", help="The run of an earlier restore, to use in place of training.")
@click.option("--mask", metavar="PATH", help="A picture, black or transparent where pixels are missing, or a folder.")
@click.option("--float", "floats", is_flag=True, help="Always write floats. [default: where rounding would lose much]")
@overwrite_option
@click.option("--sigma", type=float, metavar="X", help="The noise's sd, in the pictures' units. [default: measured]")
@click.option("--gain", type=float, metavar="X", help="The camera's units for each photon. [default: measured]")
@click.option("--offset", type=float, metavar="X", help="With --gain: its value without light. [default: 0]")
@click.option("--read-noise", type=float, metavar="X", help="With --gain: its sd without light, in its units.")
@click.option("--second-pass/--no-second-pass", default=None, help="Share among similar patches. [default: on]")
@click.option("--model", metavar="NAME", help="The model to train. [default: lognormal-normal]")
@click.option("--scales", type=int, metavar="K", help="Its number of scales. [default: 8]")
@click.option("--steps", type=int, help="Of training. [default: 600]")
@seed_option
@device_option
@figure_format_option
def restore(paths: Sequence[str], out: Path, run: Path | None, mask: str | None, **options: Any) -> None:
    """Clean noisy pictures and fill their holes, with an sd for every pixel. No clean example is needed."""
    from pyro_eavae.api.restore import RestoreSettings, restore_each
    from pyro_eavae.report.restoration import Page

    settings, page = RestoreSettings.checked(**options), Page()
    (used,) = {result.run for result in restore_each(paths, mask, run, out, settings, page)}
    click.echo("\n".join([*page.report(settings).summary, f"Page: {out / PAGE_FILE}"]))
    if used:
        click.echo(f"Run: {used.path}")
