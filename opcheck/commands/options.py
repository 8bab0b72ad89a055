"""The arguments and options that `opcheck run`, `opcheck audit` and `opcheck exec` share."""

import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
lazy import ast

import click

from opcheck.commands.errors import CommandError
from opcheck.settings import CHECKS, COMPILE_TARGETS, DEVICES, REFERENCE_DEVICES, SANITIZE_MODES, Settings, SpecError
lazy from opcheck.reporting.report_files import validate_report_paths
lazy from opcheck.reporting.reproducer_files import prepare_reproducer_directory
lazy from opcheck.workers.environment import Environment
lazy from opcheck.workers.selection import Selection
lazy from opcheck.workers.spec_config import load_spec_config
lazy from opcheck.workers.startup import start_fork_server

_REPORT_FORMATS = ("json", "junit", "html")


def add_check_options(command: Callable[..., None]) -> Callable[..., None]:
    assignments: dict[str, Any] = {"multiple": True, "metavar": "NAME=VALUE"}
    decorators = [
        click.argument("paths", metavar="PATH...", nargs=-1, required=True),
        click.option("-k", "keyword", default="", metavar="NAME", help="Check only ops whose name contains NAME."),
        click.option("--reference-device", type=click.Choice(REFERENCE_DEVICES), help="Where float64 programs run."),
        click.option("--sanitize", type=click.Choice(SANITIZE_MODES), help="Run compute-sanitizer on CUDA kernels."),
        click.option("--compile-for", type=click.Choice(COMPILE_TARGETS), help="Also compile each op for this GPU."),
        click.option("--checks", metavar="A,B", help=f"Run only these checks: {', '.join(CHECKS)}."),
        click.option("--points", type=int, metavar="N", help="Maximum points per op, beyond the required ones."),
        click.option("--explore", type=float, metavar="SECONDS", help="Search for more failures for this total time."),
        click.option("--jobs", type=int, metavar="N", help="Worker processes. Default: one for each core."),
        click.option("--shard", default="1/1", metavar="I/N", callback=_parse_shard, help="Check only shard I of N."),
        click.option("--timeout", type=float, metavar="S", help="Seconds for one compile or call. Default: 120."),
        click.option("--memory", type=float, metavar="GB", help="Limit per worker. Default: half of all memory."),
        click.option("--cache/--no-cache", default=None, help="Cache failing inputs and compiled programs."),
        click.option("--pythonpath", multiple=True, metavar="DIR", help="Add DIR to the import path."),
        click.option("--env", "variables", **assignments, callback=_parse_assignments, help="Set an env variable."),
        click.option("--jax-config", **assignments, callback=_parse_jax_config, help="Set an option of jax.config."),
        click.option("--allow-empty", "allows_empty", is_flag=True, help="Exit with 0 if every op is skipped."),
    ]
    return _apply_decorators(decorators, _add_common_options(command))


def add_rule_options(command: Callable[..., None]) -> Callable[..., None]:
    # An option that is not given must be None, so that it leaves the value in pyproject.toml alone.
    names: dict[str, Any] = {"multiple": True, "callback": lambda context, parameter, values: values or None}
    decorators = [
        click.option("--source", **names, metavar="PACKAGE", help="Fail only for rules in this package or directory."),
        click.option("--ignore", **names, metavar="RULE", help="Skip this rule, such as a gradient clip."),
    ]
    return _apply_decorators(decorators, command)


def add_recording_options(command: Callable[..., None]) -> Callable[..., None]:
    return add_rule_options(_add_common_options(command))


def pop_report_paths(options: dict[str, Any]) -> dict[str, Path]:
    return {name: path for name in _REPORT_FORMATS if (path := options.pop(name))}


def _add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    report_file: dict[str, Any] = {"type": click.Path(path_type=Path, readable=False), "metavar": "FILE"}
    decorators = [
        click.option("--device", type=click.Choice(DEVICES), help="Where ops run. Default: a GPU if there is one."),
        click.option("--seed", type=int, metavar="N", help="The random seed. Default: 0."),
        click.option("--strict/--no-strict", default=None, help="Fail on notes too."),
        click.option("-v", "--verbose", "is_verbose", is_flag=True, help="List each op's checks and signatures."),
        click.option("--json", **report_file, help="Write a JSON report."),
        click.option("--junit", **report_file, help="Write a JUnit XML report."),
        click.option("--html", **report_file, help="Write an HTML report with plots of each failure."),
        click.option(
            "--repro", type=click.Path(path_type=Path), metavar="DIR", help="Write a reproducer for each finding."
        ),
    ]
    return _apply_decorators(decorators, command)


def _apply_decorators(decorators: list[Any], command: Callable[..., None]) -> Callable[..., None]:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def execute_command(
    *,
    is_audit: bool,
    paths: tuple[str, ...],
    keyword: str,
    shard: tuple[int, int],
    pythonpath: tuple[str, ...],
    variables: dict[str, str],
    jax_config: dict[str, Any],
    is_verbose: bool,
    allows_empty: bool,
    repro: Path | None,
    **options: Any,
) -> None:
    """Validate the parsed options, check the selected ops, and exit with the status of the run."""
    report_paths = pop_report_paths(options)
    try:
        default_settings = Settings().apply_options(options)
        overrides = Environment(tuple(map(os.path.abspath, pythonpath)), variables, jax_config)
        selection = Selection.from_arguments(paths, keyword, shard, overrides.pythonpath)
        configs = {file: load_spec_config(file, Path.cwd(), options, overrides) for file in selection.files}
        # A run has one worker count and one seed in its report, which the first spec decides.
        settings = next((config.settings for config in configs.values()), default_settings)
        validate_report_paths(report_paths)
        if repro:
            prepare_reproducer_directory(repro)
        start_fork_server()
        # Imported only now, while the fork server imports JAX in parallel.
        from opcheck.commands.execution import RunOptions, execute_run

        run_options = RunOptions(settings, report_paths, is_audit, is_verbose, allows_empty, repro)
        sys.exit(execute_run(selection, configs, run_options))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SpecError as error:
        raise CommandError(str(error)) from None


def _parse_assignments(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    assignments = {}
    for assignment in values:
        name, separator, value = assignment.partition("=")
        if not (name and separator):
            raise click.BadParameter(f"write NAME=VALUE, not {assignment!r}.")
        assignments[name] = value
    return assignments


def _parse_jax_config(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    return {name: _parse_literal(value) for name, value in _parse_assignments(context, parameter, values).items()}


def _parse_literal(text: str) -> Any:
    """Return the value of a Python literal, or else `text` itself."""
    if text.lower() in ("true", "false"):  # JAX would take the string "false" as true.
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


def _parse_shard(context: click.Context, parameter: click.Parameter, value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"write I/N with I from 1 to N, such as 2/4, not {value!r}.")
    return int(match[1]), int(match[2])
