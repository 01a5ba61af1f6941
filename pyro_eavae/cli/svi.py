"""The training command."""

from pathlib import Path
from typing import Any

import click

from pyro_eavae.cli.shell import FOLDER, device_option, out_of_range_option, range_option, root_option, seed_option
from pyro_eavae.errors import UsageError


@click.command()
@click.option(
    "--model", metavar="NAME", help="{gamma,lognormal,softlaplace,vae}-{laplace,normal}, such as gamma-laplace."
)
@click.option(
    "--data", metavar="NAME|PATH", help="A data name, a folder of images, or an array file. [default: photos]"
)
@click.option("--out", type=FOLDER, help="The run folder. [default: a new one under runs/]")
@click.option("--preset", type=click.Choice(["quick", "long", "paper", "full"]), help="[default: quick]")
@click.option("--resume", is_flag=True, help="Go on with an interrupted run.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out, once the new one is finished.")
@click.option("--init", type=Path, metavar="RUN", help="Go on from a finished run, on its data or on --data.")
@click.option("--twin", is_flag=True, help="Also train the plain VAE of the same settings, and report on both.")
@device_option
@seed_option
@root_option
@click.option("--size", type=int, help="The side of images (up to 256) or patches (up to 40).")
@click.option("--patches", is_flag=True, default=None, help="Train on whitened patches of your images.")
@click.option("--patch-count", type=int, help="Patches for training and validation together.")
@click.option("--colour/--grey", default=None, help="[default: as the images are]")
@click.option("--group-by", metavar="folder|file|REGEX", help="Keep images that share this in one split.")
@range_option
@out_of_range_option
@click.option("--substitute", metavar="FILE", help="Read this in place of a named set's own file.")
@click.option("--encoder", type=click.Choice(["conditional", "mean-field"]), help="[default: conditional if dense]")
@click.option("--network", type=click.Choice(["dense", "conv"]), help="[default: dense for patches]")
@click.option("--latents", type=int, help="D, counting the scale.")
@click.option("--scales", type=int, metavar="K", help="Scale latents of a linear model. [default: 1]")
@click.option("--hidden", metavar="N,N,…", help="The encoder's layer widths, or its channel counts.")
@click.option("--likelihood", metavar="NAME", help="Such as normal, bernoulli, student-t, laplace or poisson.")
@click.option("--sigma", type=float, help="The sd of the pixel noise.")
@click.option("--learn-sigma/--fix-sigma", default=None, help="[default: learned for your own images]")
@click.option("--scale-prior", metavar="PRIOR", help="A Pyro distribution, such as 'Weibull(1, 1.5)'.")
@click.option("--latent-prior", metavar="PRIOR", help="A Pyro distribution, such as 'StudentT(df=3)'.")
@click.option("--learn-prior", type=click.Choice(["s", "z", "both"]), help="Fit the parameters of these priors.")
@click.option("--scale-guide", metavar="FAMILY", help="gamma, gamma-fixed, lognormal or softlaplace.")
@click.option("--latent-guide", metavar="FAMILY", help="tilted-laplace, laplace or normal.")
@click.option("--twin-of", metavar="MODEL", help="Give a plain VAE the settings of this EA-VAE.")
@click.option("--steps", type=int)
@click.option("--epochs", type=int)
@click.option("--batch-size", type=int)
@click.option("--learning-rate", type=float)
@click.option("--weight-decay", type=float)
@click.option("--clip-norm", type=float, help="Scale down any gradient that is longer than this.")
@click.option("--beta-z", metavar="SCHEDULE", help="The weight of z's KL: B, START:END or START:END:HOLD:RAMP.")
@click.option("--beta-s", metavar="SCHEDULE", help="The same for s. HOLD and RAMP are shares of the run.")
@click.option("--fading", type=float, help="The share of a batch that the encoder also sees faded; 0 for none.")
@click.option("--check-every", type=int, help="Steps between validations and checkpoints.")
@click.option("--patience", type=int, help="Stop after this many checks without a better result.")
@click.option("--warm-start/--no-warm-start", default=None, help="Start a linear decoder from ICA.")
@click.option("--tuned/--no-tuned", default=None, help="--no-tuned steps with stock Pyro, in fp32.")
def svi(
    out: Path | None, init: Path | None, device: str, resume: bool, overwrite: bool, twin: bool, **flags: Any
) -> None:
    """Train a model, and write its run folder and report."""
    if not (flags["model"] or init or (resume and out)):
        raise UsageError("Give --model, such as --model gamma-laplace.")
    if resume and overwrite:
        raise UsageError("Give --resume or --overwrite, not both.")
    if init and (resume or overwrite) and not out:
        raise UsageError("With --init, give the folder to resume or overwrite as --out.")
    if twin and (init or not flags["model"] or flags["model"].startswith("vae")):
        raise UsageError("--twin needs an EA-VAE as --model, and cannot go with --init.")

    from pyro_eavae.devices import pick_device
    from pyro_eavae.models.priors import parse_prior
    from pyro_eavae.report.page import check_report_folder
    from pyro_eavae.training import workers
    from pyro_eavae.workflow import launch
    from pyro_eavae.workflow.run_report import run_report

    flags |= {name: parse_prior(flags[name]) for name in ("scale_prior", "latent_prior") if flags[name] is not None}
    flags["hidden"] = None if flags["hidden"] is None else flags["hidden"].split(",")
    with workers.joined(pick_device(device)):
        reuse = resume or overwrite
        folder = out or workers.by_leader(lambda: launch.default_folder(flags["model"], flags["data"], init, reuse))
        if folder.exists():
            check_report_folder(folder, is_run_report=True)
        if twin:
            launch.check_twin_folder(folder, resume, overwrite)
        try:
            if init and not (resume and launch.has_weights(folder)):
                run = launch.continue_run(init, folder, device, resume=resume, overwrite=overwrite, **flags)
            elif resume:
                run = launch.resume_run(folder, device, **flags)
            else:
                run = launch.start_run(folder, device, overwrite=overwrite, **flags)
            twins = [launch.train_twin(folder, device, resume=resume, overwrite=overwrite, **flags)] if twin else []
        except KeyboardInterrupt:
            raise click.ClickException(
                f"Interrupted. To go on, repeat the command with --resume --out {folder}"
            ) from None
        if workers.rank():
            return
    report = run_report([run, *twins])
    report.save_with_run(folder)
    click.echo(report)
    for section in report.sections:
        for reading in section.readings():
            click.echo(reading)
    for each in twins:
        click.echo(f"Twin: {each.path}")
    click.echo(f"Report: {folder / 'report.html'}")
