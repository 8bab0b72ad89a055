"""Checks of the rounding error at the dtypes of an op, after its formulas are verified in float64."""
