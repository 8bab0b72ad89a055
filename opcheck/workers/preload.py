"""Imported by the fork server, so that each worker starts with JAX and the checks already imported."""

import gc
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
gc.disable()  # Importing allocates many objects and little garbage.

import opcheck.spec.loading  # noqa: E402
import opcheck.verdict  # noqa: E402, F401

gc.freeze()  # A collection in a worker would otherwise copy the pages that it shares with the server.
gc.enable()
signal.signal(signal.SIGINT, signal.default_int_handler)
