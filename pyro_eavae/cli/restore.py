"""The command that restores noisy and damaged pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pyro_eavae.cli.shell import FOLDER, seed_option
from pyro_eavae.errors import EavaeError


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", type=FOLDER, required=True, help="For the pictures, their sds, the page and the run.")
@click.option("--run", type=Path, metavar="RUN", help="The run of an earlier restore, to use in place of training.")
@click.option("--sigma", type=float, metavar="X", help="The noise's sd, in the pictures' units. [default: measured]")
@click.option("--mask", metavar="PATH", help="A picture that is 0 where pixels are missing, or a folder of them.")
@click.option("--second-pass/--no-second-pass", default=None, help="Share among similar patches. [default: on]")
@click.option("--model", metavar="NAME", help="[default: lognormal-normal]")
@click.option("--scales", type=int, metavar="K", help="[default: 8]")
@click.option("--steps", type=int, help="Of training. [default: 600]")
@seed_option
def restore(paths: Sequence[str], out: Path, run: Path | None, mask: str | None, **options: Any) -> None:
    """Clean noisy pictures and fill their holes, with an sd for every pixel. No clean example is needed."""
    from pyro_eavae.report.kinds import PAGE_FILE
    from pyro_eavae.report.restoration import summary_of
    from pyro_eavae.workflow.restore import Job, RestoreSettings

    job = Job(paths, mask, run, out, RestoreSettings.checked(**options))
    restored = sum(not result.error for result in job.results())
    assert job.folder and job.run
    if not restored:
        raise EavaeError(f"No picture could be restored; {out / PAGE_FILE} has the reasons.")
    click.echo("\n".join([*summary_of(job.folder.entries), f"Page: {out / PAGE_FILE}", f"Run: {job.run.path}"]))
