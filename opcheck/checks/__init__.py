"""The checks. Each has a module with a function `check_batch`, from a `BatchEvaluation` to a `CheckResult`."""
