"""The `eavae` command. Commands parse, call and print; they import the library late, so `--help` is quick."""

import click

from pyro_eavae import __version__
from pyro_eavae.cli import images, reports, restore, svi
from pyro_eavae.cli.shell import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="eavae")
def main() -> None:
    """Train Explaining-Away VAEs, check their uncertainty, and score images with them.

    Start with: svi --model gamma-laplace
    """


for module in (svi, reports, images, restore):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
