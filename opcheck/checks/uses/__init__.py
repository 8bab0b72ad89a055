"""Checks of the other ways to call an op and its rules, against the `jit(vjp)` that the gradient check verifies."""
