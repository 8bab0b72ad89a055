"""Validate the reported resolution: a relative error of three times its value must be detected in each correct op.

usage: python benchmarks/resolution.py [NAME...]
"""

import sys

from fault_injection import CORRECT_OPS, inject_fault, make_scaling_fault

import opcheck

ERROR_TO_RESOLUTION_RATIO = 3


def validate_resolution(op, **options):
    """Return the resolution reported for `op`, and whether the error derived from it is detected."""
    resolution = opcheck.check(op, checks="gradient", **options).resolution
    fault = make_scaling_fault(ERROR_TO_RESOLUTION_RATIO * resolution)
    try:
        opcheck.check(inject_fault(op, fault, all_inputs=True), checks="gradient", **options)
    except opcheck.BadGradient:
        return resolution, True
    return resolution, False


def main():
    miss_count = 0
    for name in sys.argv[1:] or CORRECT_OPS:
        resolution, is_detected = validate_resolution(CORRECT_OPS[name])
        miss_count += not is_detected
        print(f"{name:20} resolution {resolution:.1e}  {'detected' if is_detected else 'MISSED'}", flush=True)
    return 1 if miss_count else 0


if __name__ == "__main__":
    sys.exit(main())
