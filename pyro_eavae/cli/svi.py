"""The commands that train: `svi` for one model, and `sweep` for several."""

import os
from collections.abc import Callable
from itertools import count, product
from pathlib import Path
from typing import Any

import click

import pyro_eavae as ea
from pyro_eavae.cli.reports import figure_format_option
from pyro_eavae.cli.shell import FOLDER, device_option, out_of_range_option, print_report, range_option, root_option
from pyro_eavae.errors import EavaeError, UsageError

RUNS, ABSOLUTE = Path("runs"), click.Path(resolve_path=True)
GROUPS = (
    "What stays in one split: a table's column; or file, folder, patient, picture (no grouping) or a regular "
    "expression on the path. "
    "[default: the frames of a file, a DICOM patient, and each of more than 10 subfolders]"
)
LIKELIHOODS = "structured, normal, student-t, laplace, bernoulli, poisson, poisson-gain or negative-binomial."


def _training_options(of_command: list[Callable], repeats: bool) -> Callable:
    """The options of one command among those of both. `repeats` lets a sweep give an option several values."""

    def swept(name: str, text: str, **more: Any) -> Callable:
        return click.option(name, help=text, multiple=repeats, **more)

    def fixed(name: str, text: str, **more: Any) -> Callable:
        return swept(name, text, **more, callback=_only_once if repeats else None)

    options = [
        swept("--model", "{gamma,lognormal,softlaplace,vae}-{laplace,normal}, such as gamma-laplace.", metavar="NAME"),
        fixed("--data", "A data name, a folder of images, a table or an array. [default: photos]", metavar="NAME|PATH"),
        *of_command,
        click.option("--twin", is_flag=True, help="Also train the plain VAE of the same settings, and report on both."),
        swept("--steps", "The length of training, in batches.", type=int),
        fixed("--preset", "[default: quick]", type=click.Choice(["quick", "long", "paper", "full"])),
        swept("--init", "Go on from this finished run, with its settings.", type=ABSOLUTE, metavar="RUN"),
        fixed("--seed", "The first seed." if repeats else "[default: 0]", type=click.IntRange(0, 2**32 - 1)),
        device_option,
        figure_format_option,
        swept("--scale-prior", "A Pyro distribution, such as 'Weibull(1, 1.5)'.", metavar="PRIOR"),
        swept("--latent-prior", "A Pyro distribution, such as 'StudentT(df=3)'.", metavar="PRIOR"),
        swept("--learn-prior", "Fit the parameters of these priors.", type=click.Choice(["s", "z", "both"])),
        swept("--latents", "The number of latents, counting the scale.", type=int),
        swept("--likelihood", LIKELIHOODS, metavar="NAME"),
        click.option("--covariate", "covariates", multiple=True, metavar="NAME", help="A column to condition on."),
        click.option("--ignore", multiple=True, metavar="NAME", help="A column to leave out. Both may be repeated."),
        fixed("--labels", "A column of classes, which only reports use.", metavar="NAME"),
        fixed("--size", "The side of images (up to 256) or patches (up to 40).", type=int),
        click.option("--patches", is_flag=True, default=None, help="Train on whitened patches of your images."),
        fixed("--patch-count", "Patches for training and validation together.", type=int),
        click.option("--colour/--grey", default=None, help="[default: as the images are]"),
        fixed("--group-by", GROUPS, metavar="WHAT"),
        range_option,
        out_of_range_option,
        root_option,
        fixed("--substitute", "Read this in place of a named set's own file.", type=ABSOLUTE),
        click.option("--detector/--no-detector", default=None, help="Fit the outlier detector. [default: yes]"),
        swept("--encoder", "[default: conditional if dense]", type=click.Choice(["conditional", "mean-field"])),
        swept("--network", "[default: dense for patches and vectors]", type=click.Choice(["dense", "conv"])),
        swept("--scales", "Scale latents of a dense model. [default: 1]", type=int, metavar="K"),
        swept("--hidden", "The encoder's layer widths, or its channel counts.", metavar="N,N,…"),
        swept("--sigma", "The sd of the observation noise.", type=float),
        click.option("--learn-sigma/--fix-sigma", default=None, help="[default: learned for your own data]"),
        swept("--scale-guide", "gamma, gamma-fixed, lognormal or softlaplace.", metavar="FAMILY"),
        swept("--latent-guide", "tilted-laplace, laplace or normal.", metavar="FAMILY"),
        swept("--twin-of", "Give a plain VAE the settings of this EA-VAE.", metavar="MODEL"),
        swept("--epochs", "The length of training, in passes over the data.", type=int),
        swept("--batch-size", "Observations in a step.", type=int),
        swept("--learning-rate", "Adam's highest rate.", type=float),
        swept("--weight-decay", "Adam's weight decay.", type=float),
        swept("--clip-norm", "Scale down any gradient that is longer than this.", type=float),
        swept("--beta-z", "The weight of z's KL: B, START:END or START:END:HOLD:RAMP.", metavar="SCHEDULE"),
        swept("--beta-s", "The same for s. HOLD and RAMP are shares of the run.", metavar="SCHEDULE"),
        swept("--fading", "The share of a batch that the encoder also sees faded; 0 for none.", type=float),
        swept("--check-every", "Steps between validations, each of which saves a checkpoint.", type=int),
        swept("--patience", "Stop after this many validations without a better loss.", type=int),
        click.option("--warm-start/--no-warm-start", default=None, help="Start a linear decoder from ICA."),
        click.option("--tuned/--no-tuned", default=None, help="--no-tuned steps with stock Pyro, in float32."),
    ]

    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _only_once(context: click.Context, option: click.Parameter, values: tuple) -> Any:
    if len(values) > 1:
        raise click.BadParameter("all runs of a sweep share it, so it can be given only once.")
    return values[0] if values else None


@click.command()
@_training_options(
    [
        click.option("--out", type=FOLDER, help="The run folder. [default: a new one under runs/]"),
        click.option("--resume", is_flag=True, help="Finish a stopped run. With --out, no other option is needed."),
        click.option("--overwrite", is_flag=True, help="Replace the run in --out, once the new one has finished."),
    ],
    repeats=False,
)
def svi(
    out: Path | None, device: str, resume: bool, overwrite: bool, twin: bool, figure_format: str, **flags: Any
) -> None:
    """Train a model, and write its run folder and report."""
    flags = _given(flags)
    if not (flags.keys() & {"model", "init"} or (resume and out)):
        raise UsageError("Give --model, such as --model gamma-laplace; or give --resume a run as --out.")
    try:
        from pyro_eavae.api.launch import train_with_twin
        from pyro_eavae.devices import pick_device
        from pyro_eavae.report.page import check_run_report
        from pyro_eavae.training import distributed

        with distributed.process_group(pick_device(device)):
            out = out or distributed.on_rank_zero(lambda: _default_folder(flags, is_reused=resume or overwrite))
            if str(out.resolve()) == flags.get("init"):
                raise UsageError("--init goes on into a new folder. Give another --out.")
            check_run_report(out)
            runs = train_with_twin(out, flags, twin, device, resume, overwrite)
        if os.environ.get("RANK", "0") == "0":  # under torchrun, one process writes
            _report_on(runs, out, figure_format)
    except KeyboardInterrupt:
        advice = f"eavae svi --resume --out {out}" if out and any(out.rglob("run.json")) else "repeat the command"
        raise click.ClickException(f"Interrupted. To go on: {advice}") from None


@click.command()
@_training_options(
    [
        click.option("--seeds", type=int, default=3, show_default=True, help="Runs of each variant."),
        click.option("--jobs", type=int, default=1, show_default=True, help="Runs that train at once."),
        click.option("--out", type=FOLDER, help="For the runs and the page. [default: runs/sweep-DATA]"),
        click.option("--overwrite", is_flag=True, help="Replace another report in --out. Runs are never replaced."),
    ],
    repeats=True,
)
def sweep(
    out: Path | None, seeds: int, jobs: int, twin: bool, overwrite: bool, figure_format: str, **flags: Any
) -> None:
    """Train variants of a model from several seeds, and compare them.

    An option of the model or of its training may be repeated, and each combination is a variant. Run the command again
    to finish a stopped sweep, or to add variants or seeds.

    Try: sweep --model gamma-laplace --model vae-laplace --seeds 3 --jobs 2
    """
    from pyro_eavae.api import launch
    from pyro_eavae.api.sweep import earlier_names

    of_data = _given({name: flags.pop(name) for name in flags.keys() & launch.OF_THE_DATA})
    lists = {name: value if isinstance(value, tuple) else [value] for name, value in _given(flags).items()}
    if "model" not in lists and "init" not in lists:
        raise UsageError("Give --model, once for each model to compare.")
    variants = {}
    for values in product(*lists.values()):
        chosen = dict(zip(lists, values))
        is_plain = chosen.get("model", "").lower().startswith("vae")
        chosen = launch.without_scale(chosen) if is_plain else chosen
        for each in [chosen, launch.twin_options(chosen)] if twin and not is_plain else [chosen]:
            variants[_variant_name(each, lists)] = launch.from_flags(each)
    data = launch.data_for(of_data | next(iter(variants.values())))
    out = out or RUNS / f"sweep-{_data_name(of_data)}"
    try:
        names = earlier_names(data, variants, out)
        runs = ea.sweep(data, {names[name]: its for name, its in variants.items()}, seeds=seeds, jobs=jobs, out=out)
    except KeyboardInterrupt:
        raise click.ClickException("Interrupted. To go on, repeat the command.") from None
    for name in variants:
        if names[name] in runs:  # the page has today's names
            runs[name] = runs.pop(names[name])
    print_report(ea.compare(runs, out, overwrite=overwrite, figure_format=figure_format), out)
    if failed := len(variants) * seeds - sum(map(len, runs.values())):
        raise EavaeError(f"{failed} of the runs failed, and are not in the comparison. See the warnings above.")


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _variant_name(flags: dict[str, Any], lists: dict[str, Any]) -> str:
    """The model, and then each option that is swept."""
    if "init" in flags:  # a name must hold no absolute path
        flags = flags | {"init": os.path.relpath(flags["init"], os.path.commonpath(lists["init"]))}
    swept = [f"{name}={flags[name]}" for name in sorted(flags) if name != "model" and len(lists.get(name, ())) > 1]
    twin = [f"twin of {flags['twin_of']}"] if "twin_of" in flags and "twin_of" not in lists else []
    return " ".join([flags.get("model", "continued"), *twin, *swept])


def _default_folder(flags: dict[str, Any], is_reused: bool) -> Path:
    """`runs/MODEL-DATA` or `runs/INIT-continued`, numbered past those that are taken, or else the last of those."""
    name = f"{Path(flags['init']).name}-continued" if "init" in flags else f"{flags['model']}-{_data_name(flags)}"
    previous = RUNS / name
    for number in count(1):
        if not (folder := RUNS / (name if number == 1 else f"{name}-{number}")).exists():
            break
        previous = folder
    return previous if is_reused else folder


def _data_name(flags: dict[str, Any]) -> str:
    return Path(flags.get("data", "photos").removeprefix("named:")).absolute().stem


def _report_on(runs: list["ea.Run"], out: Path, figure_format: str) -> None:
    from pyro_eavae.api.analyze import run_report

    report = run_report(runs)
    report.save_with_run(out, figure_format)
    readings = [reading for section in report.sections for reading in section.readings()]
    print_report(report, out, [*readings, *(f"Twin: {twin.path}" for twin in runs[1:])])
