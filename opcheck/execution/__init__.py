"""Compiling and evaluating an op at one signature, on a device."""
