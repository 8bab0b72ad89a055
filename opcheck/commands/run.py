"""`opcheck run`."""

from typing import Any

import click

from opcheck.commands.options import add_check_options, execute_command


@click.command("run")
@add_check_options
def run_checks(**options: Any) -> None:
    """Check the ops that spec files declare.

    Each PATH is a spec file, a directory of them, or file.py::op.

    Exits with 0 if all pass, 1 for any finding, and 2 for bad usage, a spec that does not load, or no op checked.
    """
    execute_command(is_audit=False, **options)
