"""The `eavae` command. Commands parse, call and print; they import the library late, so `--help` is quick."""

import click

from pyro_eavae import __version__
from pyro_eavae.cli.images import encode, sample, score
from pyro_eavae.cli.reports import analyze, audit, ppc, reproduce
from pyro_eavae.cli.restore import restore
from pyro_eavae.cli.shell import Program
from pyro_eavae.cli.svi import svi


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="eavae")
def main() -> None:
    """Train Explaining-Away VAEs, check their uncertainty, and score images with them.

    Start with: svi --model gamma-laplace
    """


for command in (svi, analyze, sample, ppc, audit, score, encode, restore, reproduce):
    main.add_command(command)
