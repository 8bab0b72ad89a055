"""The subcommands `run`, `audit`, `exec` and `init`, one a module, and the code that they share.

`opcheck --help` imports the subcommands, so they import JAX, NumPy and Rich only when they run.
"""
