"""What every command shares: options, and errors and warnings as one line each."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import pyro_eavae as ea
from pyro_eavae.errors import EavaeError, EavaeWarning, UsageError

FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)

device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
root_option = click.option(
    "--data-root", "root", metavar="DIR", help="Holds the named data sets. [default: $EAVAE_DATA, or data]"
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="[default: 0]")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace an earlier result of other inputs or options."
)
range_option = click.option(
    "--intensity-range", type=(float, float), metavar="LOW HIGH", help="Black and white, in the files' own units."
)
out_of_range_option = click.option(
    "--out-of-range",
    type=click.Choice(["refuse", "clip", "keep"]),
    help="Values past black or white: clip for a CT window, keep for noisy floats. [default: the run's, or refuse]",
)


def print_report(report: "ea.Report", out: Path, details: Sequence[str] = ()) -> None:
    for line in [str(report), *details, *report.skipped, f"Report: {out / 'report.html'}"]:
        click.echo(line)


class WrongCall(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("pyro_eavae"), logging.StreamHandler()
        is_leader = os.environ.get("RANK", "0") == "0"  # under torchrun, one process speaks
        log.setLevel(logging.INFO if is_leader else logging.ERROR)
        log.addHandler(handler)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for file names that the terminal cannot show
        try:
            with warnings.catch_warnings(action="default" if is_leader else "ignore", category=EavaeWarning):
                warnings.filterwarnings("ignore", module=r"(pydicom|PIL|tifffile)\b")  # about files that they can read
                warnings.filterwarnings("ignore", "Encountered NaN: loss")  # Pyro's; training explains it in full
                warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
                return super().invoke(context)
        except UsageError as error:
            raise WrongCall(str(error)) from None
        except BrokenPipeError:
            raise
        except (EavaeError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
                raise
            raise click.ClickException("Out of memory. Lower --batch-size, --size, --latents or --images.") from None
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
