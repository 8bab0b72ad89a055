"""Writing a file so that a reader never sees part of it."""

import os
import stat
import uuid
from pathlib import Path


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, keeping the mode of an existing file. A symbolic link is replaced, not followed."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            if path.is_file() and not path.is_symlink():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(content)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
