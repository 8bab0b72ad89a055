"""`opcheck init`."""

from pathlib import Path

import click

from opcheck.commands.errors import CommandError
from opcheck.settings import SpecError


@click.command("init")
@click.argument("module")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The file to write. Default: MODULE_spec.py.")
@click.option("--record", "command", metavar="'SCRIPT ARGS'", help="Take shapes and ranges from a run of this script.")
def initialize_spec(module: str, output: Path | None, command: str | None) -> None:
    """Write a first spec for the custom rules in a module.

    MODULE is a module name or a file. An existing spec is never overwritten.
    """
    from opcheck.commands.starter import write_starter_spec  # Imports JAX, which the other subcommands must not.

    try:
        click.echo(write_starter_spec(module, output, command))
    except SpecError as error:
        raise CommandError(str(error)) from None
