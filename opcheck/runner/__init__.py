"""Runs the checks over an op's plan, and aggregates their results."""
