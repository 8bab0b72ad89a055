"""`opcheck audit`."""

from typing import Any

import click

from opcheck.commands.options import add_check_options, add_rule_options, execute_command


@click.command("audit")
@add_check_options
@add_rule_options
def audit_ops(**options: Any) -> None:
    """Check each custom rule inside the ops of a spec.

    Each rule is checked alone, on the values that reach it. PATH and the exit status are as for `opcheck run`.
    """
    execute_command(is_audit=True, **options)
