"""Tracing jaxprs, and the interpreter that promotes, perturbs and rewrites them."""
