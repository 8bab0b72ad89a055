"""The error that a subcommand raises for invalid input."""

import click

lazy from opcheck.plain_text import sanitize_text


class CommandError(click.ClickException):
    """Exits like click's usage errors, without repeating the usage text."""

    exit_code = 2

    def format_message(self) -> str:
        return sanitize_text(self.message)
