"""Score opcheck and jax.test_util.check_grads on ops that are known to be correct or faulty.

usage: python benchmarks/accuracy.py [--seed N] [--no-peers] [GROUP...]

A group is a subdirectory of benchmarks/cases, or `injected`. The exit status is 1 if any verdict of opcheck is wrong.
"""

import argparse
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from opcheck_process import BENCHMARKS_DIRECTORY, CASES_DIRECTORY, run_opcheck

PEER_GROUPS = ("ops", "field", "libraries")  # The others need checks that check_grads does not claim to make.
GROUPS = (
    *PEER_GROUPS,
    *"basics jobs rewrites faults coverage declarations kernels training".split(),
    *"uses branches solvers optimizations audit injected".split(),
)
PEER_SIGNATURE_COUNT = 4  # check_grads compiles again for each signature.
PEER_POINT_COUNT = 32  # The first points of a plan, which are mostly edge cases.
PEER_LABELS = ("check_grads, 1 point", f"check_grads, x64, {PEER_POINT_COUNT} points")


class Score(NamedTuple):
    is_faulty: bool
    is_verdict_correct: bool


def matches_label(result, label):
    """A faulty op needs the finding kind and reason of its label. A correct op must pass."""
    if label["truth"] == "doubtful":  # A note is enough.
        return bool(result["findings"] or result["notes"])
    if label["truth"] == "right":
        return result["status"] in (("passed", "skipped", "inconclusive") if label.get("skips_ok") else ("passed",))
    findings = [finding for finding in result["findings"] if finding["kind"] in label.get("kinds", ())]
    return bool(findings) and label.get("reason", "") in (findings[0]["reason"] or "")


def score_labeled_group(group, seed):
    report = run_opcheck(CASES_DIRECTORY / group, seed, "audit" if group == "audit" else "run")
    results = {result["name"]: result for result in report["ops"]}
    jax_version = report["jax"].rpartition(".")[0]
    labels = json.loads((CASES_DIRECTORY / group / "labels.json").read_text())
    return {
        name: Score(label["truth"] != "right", matches_label(results[name], label))
        for name, label in labels.items()
        if jax_version in label.get("live_in", [jax_version])
    }


def score_injected_faults(seed):
    scores = {}
    for result in run_opcheck(BENCHMARKS_DIRECTORY / "injected_faults.py", seed)["ops"]:
        is_faulty = result["name"].startswith("faulty[")
        verdict = result["findings"][0]["kind"] if result["findings"] else result["status"]
        scores[result["name"]] = Score(is_faulty, verdict == ("BadGradient" if is_faulty else "passed"))
    return scores


def fails_check_grads(op, signature, arguments, use_x64):
    import jax
    import numpy as np
    from jax.test_util import check_grads

    def call_op(*differentiated_arguments):
        replacements = dict(zip(signature.wrt, differentiated_arguments))
        leaves = [replacements.get(index, argument) for index, argument in enumerate(arguments)]
        return signature.binding.call_function(op, signature.build_arguments(leaves))

    # NumPy gives bfloat16 the kind "V".
    promoted_dtypes = {"f": np.float64, "V": np.float64, "c": np.complex128} if use_x64 else {}
    arguments = [array.astype(promoted_dtypes.get(array.dtype.kind, array.dtype)) for array in arguments]
    order = 1 if op.host else op.order
    with jax.enable_x64(use_x64):
        try:
            check_grads(jax.jit(call_op), [arguments[index] for index in signature.wrt], order, ["rev"])
        except Exception:
            return True
    return False


def run_check_grads(spec_path, seed):
    """For each op in `spec_path`, return whether it fails check_grads in each configuration of PEER_LABELS."""

    from opcheck.execution.op_instance import OpInstance
    from opcheck.execution.placement import select_placement
    from opcheck.generation.plan import Plan
    from opcheck.spec.loading import load_ops

    failures = {}
    for name, op in load_ops(spec_path).items():
        if op.host:  # check_grads calls it through a callback, which needs the shape of the output.
            op.returns = op.returns or next(iter(op.input_descriptions.values()))
        sources = Plan(op, seed, None).sources[:PEER_SIGNATURE_COUNT]
        points = []
        for source in sources:
            candidates = next(source.generate_blocks())[: PEER_POINT_COUNT // len(sources)]
            arguments = OpInstance(op, source.signature, select_placement("auto", None)).filter_valid_points(
                candidates
            )[1]
            points += [(source.signature, point) for point in zip(*arguments.values())]
        fails_at_first_point = fails_check_grads(op, *points[0], use_x64=False)
        fails_in_x64 = any(fails_check_grads(op, *point, use_x64=True) for point in points)
        failures[name] = fails_at_first_point, fails_in_x64
    return failures


def print_scores(tool_label, scores):
    faulty = [score.is_verdict_correct for score in scores if score.is_faulty]
    correct = [score.is_verdict_correct for score in scores if not score.is_faulty]
    detections = f"detected {sum(faulty):3} of {len(faulty):3}"
    false_positives = f"false positives {correct.count(False):2} of {len(correct)}"
    print(f"  {tool_label:32} {detections}, {false_positives}", flush=True)


def print_peer_scores(group, seed, opcheck_scores):
    spec_paths = sorted((CASES_DIRECTORY / group).glob("*.py"))
    failures = {}
    # A spec may change JAX's configuration, so each gets a new process.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for spec_failures in pool.map(run_check_grads, spec_paths, itertools.repeat(seed)):
            failures |= spec_failures
    for index, tool_label in enumerate(PEER_LABELS):
        scores = [
            Score(score.is_faulty, failures[name][index] == score.is_faulty) for name, score in opcheck_scores.items()
        ]
        print_scores(tool_label, scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=GROUPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    wrong_verdicts = []
    for group in args.groups:
        scores = score_injected_faults(args.seed) if group == "injected" else score_labeled_group(group, args.seed)
        wrong_verdicts += [f"{group}/{name}" for name, score in scores.items() if not score.is_verdict_correct]
        print(group)
        print_scores("opcheck", scores.values())
        if group in PEER_GROUPS and not args.no_peers:
            print_peer_scores(group, args.seed, scores)
    print("opcheck's wrong verdicts:", ", ".join(wrong_verdicts) or "none")
    return 1 if wrong_verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
