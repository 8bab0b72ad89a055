"""Locating the custom rules in a model, recording their inputs, and checking each rule separately."""
