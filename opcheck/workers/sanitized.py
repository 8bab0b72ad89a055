"""The process that runs under `compute-sanitizer`. It loads a spec as its worker did, and calls one op's kernels."""

import ctypes
import pickle
import sys
from dataclasses import replace

from opcheck.execution.placement import select_placement
from opcheck.generation.plan import Plan
from opcheck.runner.check_runner import suppress_numerical_warnings
from opcheck.runner.sanitizer import SanitizedProcess, run_required_signatures
from opcheck.workers import server
from opcheck.workers.messages import Job


def describe_process(job: Job, op_name: str) -> SanitizedProcess:
    request = replace(job, are_cores_busy=ctypes.c_bool(True)), op_name
    return SanitizedProcess([sys.executable, "-P", "-m", __name__], pickle.dumps(request))


def main() -> None:
    job, op_name = pickle.load(sys.stdin.buffer)
    sys.path[:0] = job.config.environment.pythonpath
    server.configure_jax(job, cache_directory=None)
    ops, reply = server.load_spec(job)
    if op_name not in ops:
        sys.exit(str(getattr(reply, "message", reply)))
    placement = select_placement(job.settings.device, None, job.slot)
    assert placement
    with suppress_numerical_warnings():
        run_required_signatures(Plan(ops[op_name], job.settings.seed, points=None), placement)


if __name__ == "__main__":
    main()
