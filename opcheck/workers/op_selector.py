"""Writing and parsing `file.py::op`, so that a printed selector works whatever characters its two parts contain."""

import os
import re
from pathlib import Path

from opcheck.settings import SpecError

_SEPARATOR = "::"
_ESCAPE_SEQUENCE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def format_selector(file: str, op_name: str) -> str:
    file = f"./{file}" if file.startswith("-") else file  # Otherwise it would be parsed as an option.
    return f"{_escape_text(file)}{_SEPARATOR}{_escape_text(op_name)}"


def parse_selector(argument: str) -> tuple[Path, str]:
    """Return the path, and the op name or an empty string. The name may still need `unescape_text`."""
    # Either part may contain the separator, so the longest prefix that exists is the path.
    indices = [index for index in range(len(argument)) if argument.startswith(_SEPARATOR, index)]
    for index in [len(argument), *reversed(indices)]:
        prefix = argument[:index]
        op_name = argument[index + len(_SEPARATOR) :]
        for path in filter(os.path.exists, (prefix, unescape_text(prefix))):
            if op_name and os.path.isdir(path):
                raise SpecError(f"{path} is a directory. Select ops in a directory with -k {op_name}.")
            return Path(path), op_name
    raise SpecError(f"There is no file or directory {argument.partition(_SEPARATOR)[0]}.")


def unescape_text(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def _escape_text(text: str) -> str:
    """Use Python's escape sequences for the characters that cannot be copied from a terminal."""
    if text.isprintable():
        return text
    return "".join(repr(character)[1:-1] for character in text)
