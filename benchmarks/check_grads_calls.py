"""Compare `opcheck.check_grads` with JAX's checker on the calls in JAX's own tests.

usage: python benchmarks/check_grads_calls.py JAX_CHECKOUT OUTPUT_DIRECTORY

Each checker runs in its own pytest process, so that neither warms a cache for the other. This file is also the plugin
of those processes. A checker is not run again if OUTPUT_DIRECTORY has its log. JAX's tests need absl-py and SciPy.
"""

import inspect
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

TEST_MODULES = (
    "lax_autodiff", "nn", "linalg", "eigh", "lax_scipy", "lax_scipy_special_functions", "lax_scipy_sparse",
    "custom_root", "custom_linear_solve", "ode",
)  # fmt: skip
MAX_CALLS_PER_METHOD = 2  # Most test methods repeat their calls for many shapes and dtypes.


def get_method_name(test_id: str) -> str:
    """Remove the index of a parameterized test, or the shapes and dtypes in its name."""
    return re.sub(r"(_(s|\d+|(\d+x)+\d+|[a-z]+(16|32|64)))+$|\d+$", "", test_id)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    item_counts: Counter[str] = Counter()

    def is_selected(item: Any) -> bool:
        method_name = get_method_name(item.nodeid)
        item_counts[method_name] += 1
        is_within_limit = item_counts[method_name] <= MAX_CALLS_PER_METHOD
        return is_within_limit and "check_grads" in inspect.getsource(inspect.unwrap(item.function))

    items[:] = filter(is_selected, items)


def pytest_configure() -> None:
    import jax.test_util
    from jax._src import public_test_util, test_util

    import opcheck

    check_grads = (opcheck if os.environ["CHECKER"] == "opcheck" else jax.test_util).check_grads
    call_counts: Counter[str] = Counter()

    def log_call(*args: Any, **options: Any) -> None:
        test_id = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        method_name = get_method_name(test_id)
        call_counts[method_name] += 1
        if call_counts[method_name] > MAX_CALLS_PER_METHOD:
            return
        error_text, start_time = None, time.process_time()
        try:
            check_grads(*args, **options)
        except Exception as error:
            error_text = f"{type(error).__name__}: {error}"
        row = f"{test_id} #{call_counts[method_name]}", time.process_time() - start_time, error_text
        with open(os.environ["CHECKER_LOG"], "a") as log_file:
            print(json.dumps(row), file=log_file)

    for module in (jax.test_util, public_test_util, test_util):
        module.check_grads = log_call  # type: ignore[attr-defined]


def run_checker(checker: str, checkout: Path, output_directory: Path) -> dict[str, tuple[float, str | None]]:
    """Return the CPU seconds and the error of each call."""
    log_path = output_directory / f"{checker}.jsonl"
    if not log_path.exists():
        test_paths = [checkout / "tests" / f"{name}_test.py" for name in TEST_MODULES]
        # Without these options, pytest would import JAX from the checkout, which need not match the installed jaxlib.
        options = ["-c", os.devnull, "--rootdir", checkout, "--noconftest", "-p", "no:cacheprovider"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", Path(__file__).stem, *options, *test_paths]
        environment = os.environ | {"CHECKER": checker, "CHECKER_LOG": str(log_path)}
        subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=False)
    return {call: (seconds, error) for call, seconds, error in map(json.loads, log_path.read_text().splitlines())}


def main() -> None:
    checkout, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    jax_results, opcheck_results = (run_checker(name, checkout, output_directory) for name in ("jax", "opcheck"))
    calls = [call for call, (_, error) in jax_results.items() if not error]
    failures = {call: error for call in calls if (error := opcheck_results[call][1])}
    for call, error in failures.items():
        print(f"FAIL {call}\n{error}\n")
    print(f"opcheck passes {len(calls) - len(failures)} of the {len(calls)} calls that JAX's checker passes.")
    jax_seconds, opcheck_seconds = ([results[call][0] for call in calls] for results in (jax_results, opcheck_results))
    speedups = [baseline / seconds for baseline, seconds in zip(jax_seconds, opcheck_seconds)]
    print(f"CPU seconds: {sum(jax_seconds):.1f} for JAX, {sum(opcheck_seconds):.1f} for opcheck.")
    print(f"Median speedup: {statistics.median(speedups):.2f}. Slower on {sum(x < 1 for x in speedups)} calls.")


if __name__ == "__main__":
    main()
