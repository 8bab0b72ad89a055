"""`opcheck exec`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from opcheck.commands.errors import CommandError
from opcheck.commands.options import add_recording_options, pop_report_paths
from opcheck.settings import Settings, SpecError
lazy from opcheck.commands.script import Script
lazy from opcheck.commands.script_checking import check_script
lazy from opcheck.reporting.report_files import validate_report_paths
lazy from opcheck.reporting.reproducer_files import prepare_reproducer_directory


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as in python -m.")
@add_recording_options
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def execute_script(
    script: str, args: tuple[str, ...], is_module: bool, is_verbose: bool, repro: Path | None, **options: Any
) -> None:
    """Run a script, and check each custom rule that it calls.

    Each rule is checked on the values that reached it. Options go before SCRIPT, and ARGS are passed to it.

    The report goes to stderr. Exits with the script's status if that is not 0, with 1 for any finding, and with 2 for
    bad usage or if no rule was checked.
    """
    report_paths = {name: Path(os.path.abspath(path)) for name, path in pop_report_paths(options).items()}
    try:
        target = Script(script, args, is_module)
        settings = Settings.from_project(target.directory, Path.cwd()).apply_options(options)
        validate_report_paths(report_paths)
        if repro:
            prepare_reproducer_directory(repro)
        sys.exit(check_script(target, settings, report_paths, repro, is_verbose))
    except SpecError as error:
        raise CommandError(str(error)) from None
