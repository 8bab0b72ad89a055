"""The `opcheck` command. Each subcommand is a module of `opcheck.commands`."""

import click

from opcheck.commands.audit import audit_ops
from opcheck.commands.exec import execute_script
from opcheck.commands.init import initialize_spec
from opcheck.commands.run import run_checks


@click.group(
    commands=[execute_script, run_checks, audit_ops, initialize_spec],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="opcheck")
def main() -> None:
    """Check custom JAX gradients against finite differences.

    To check existing code, use `opcheck exec SCRIPT` or `pytest --opcheck`. To check more shapes and values, write a
    spec with `opcheck init MODULE`, then use `opcheck run`.
    """
