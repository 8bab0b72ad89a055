"""`python -m opcheck`."""

import os
import sys

if __name__ == "__main__":
    # -m puts the working directory first, where a signal.py would shadow the standard library.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))

    from opcheck.cli import main

    main(prog_name="opcheck")
