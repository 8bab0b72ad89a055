"""The JSON report. Every field is named here, so that renaming an attribute cannot change the schema."""

import json
from typing import Any

from opcheck.findings import BranchCoverage, Finding, LoadError, Plot, Report, Result

SCHEMA_VERSION = 1


def format_json(report: Report) -> str:
    content = {
        "schema": SCHEMA_VERSION,
        "seed": report.seed,
        "device": report.device,
        "jax": report.jax,
        "seconds": report.seconds,
        "interrupted": report.interrupted,
        "errors": [_serialize_error(error) for error in report.errors],
        "ops": [_serialize_result(result) for result in report.ops],
    }
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def _serialize_error(error: LoadError) -> dict[str, Any]:
    return {"file": error.file, "message": error.message, "line": error.line}


def _serialize_result(result: Result) -> dict[str, Any]:
    return {
        "name": result.name,
        "file": result.file,
        "line": result.line,
        "status": result.status,
        "device": result.device,
        "seconds": result.seconds,
        "points": result.points,
        "shapes": result.shapes,
        "set_aside": result.set_aside,
        "resolution": result.resolution,
        "accuracy": {
            name: {"error": accuracy.error, "baseline_error": accuracy.baseline_error}
            for name, accuracy in result.accuracy.items()
        },
        "checks": result.checks,
        "skipped": result.skipped,
        "undifferentiated": result.undifferentiated,
        "uses": result.uses,
        "rules": result.rules,
        "kernels": result.kernels,
        "budget": result.budget,
        "notes": result.notes,
        "reason": result.reason,
        "findings": [_serialize_finding(finding) for finding in result.findings],
        "compile_count": result.compile_count,
        "signatures": result.signatures,
        "skipped_signatures": result.skipped_signatures,
        "branch_coverage": _serialize_branch_coverage(result.branch_coverage) if result.branch_coverage else None,
        "residual_bytes": result.residual_bytes,
    }


def _serialize_branch_coverage(coverage: BranchCoverage) -> dict[str, Any]:
    content = {"covered": coverage.covered_count, "total": coverage.total_count, "missed": coverage.missed_locations}
    return content | ({"unmeasured": coverage.unmeasured_locations} if coverage.unmeasured_locations else {})


def _serialize_finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "message": finding.message,
        "check": finding.check,
        "reason": finding.reason,
        "input": finding.input,
        "inputs": finding.inputs,
        "shrunk_from": finding.shrunk_from,
        "evidence": finding.evidence,
        "diagnosis": finding.diagnosis,
        "stage": finding.stage,
        "signal": finding.signal,
        "example": finding.example,
        "replay": finding.replay,
        "plot": _serialize_plot(finding.plot) if finding.plot else None,
        "condition": finding.condition,
        "region": finding.region,
    }


def _serialize_plot(plot: Plot) -> dict[str, Any]:
    return {
        "rows": plot.rows,
        "columns": plot.columns,
        "rule": plot.rule,
        "measured": plot.measured,
        "along": plot.along,
        "at": plot.at,
        "positions": plot.positions,
        "rule_slopes": plot.rule_slopes,
        "measured_slopes": plot.measured_slopes,
        "varies_cotangent": plot.varies_cotangent,
    }
