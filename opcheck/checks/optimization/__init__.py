"""Checks that tracing again, compiling and rewriting change no result."""
