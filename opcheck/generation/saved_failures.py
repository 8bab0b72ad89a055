"""Failing inputs, saved between runs as `.npz` files. docs/running.md specifies the format."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.files import write_file_atomically
from opcheck.generation.signature import Leaf, Points, Signature, strip_occurrence_suffix
from opcheck.generation.values import is_allowed

FORMAT_VERSION = 1
STATE_DIRECTORY = Path(".opcheck")
MAX_ARRAY_BYTES = 2**24  # Larger inputs are not saved, to keep the user's project directory small.
_MAX_ARCHIVE_BYTES = 2 * MAX_ARRAY_BYTES  # Uncompressed, with headers. It bounds the memory that loading can take.
_MAX_NAME_LENGTH = 60  # File systems limit the length of a file name. The digest keeps truncated names distinct.

type CandidateLister = Callable[[dict[str, Any] | None], list[Signature]]  # Takes the saved `choice`.


def get_failure_path(spec_file: str, op_name: str) -> Path:
    digest = hashlib.sha256(f"{spec_file}::{op_name}".encode(errors="replace")).hexdigest()[:12]
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", op_name)[:_MAX_NAME_LENGTH]
    return STATE_DIRECTORY.resolve() / "failures" / f"{safe_name}-{digest}.npz"


def save_failure(path: Path, point: Points) -> None:
    """Write the first row of `point` to `path`. A write error is ignored, since the finding is reported anyway."""
    signature = point.signature
    header = {
        "format": FORMAT_VERSION,
        "choice": signature.choice,
        "key": _format_key(signature),
        "key_digest": _compute_key_digest(signature),
        "inputs": _list_input_names(signature),
    }
    arrays = [_convert_to_builtin_dtype(array[0]) for array in point.parameters]
    if sum(array.nbytes for array in arrays) > MAX_ARRAY_BYTES:
        return
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, header=np.array(json.dumps(header)))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path.parent.parent / ".gitignore", b"*\n")
        write_file_atomically(path, buffer.getvalue())


def _convert_to_builtin_dtype(array: np.ndarray) -> np.ndarray:
    """The .npy format has no bfloat16, float8 or int4, and float32 represents each of them exactly."""
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def load_failure(path: Path, list_candidates: CandidateLister) -> Points | None:
    """Return the saved point, or None if `path` is missing or corrupt, or the op no longer accepts the point."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_ARCHIVE_BYTES:
                return None
        with np.load(path, allow_pickle=False) as file:
            header = json.loads(str(file["header"]))
            if header["format"] != FORMAT_VERSION:
                return None
            signature = _match_signature(header, list_candidates(_parse_choice(header["choice"])))
            if signature is None or header["inputs"] != _list_input_names(signature):
                return None
            arrays = [file[f"arr_{i}"].astype(leaf.dtype) for i, leaf in enumerate(signature.leaves)]
    except Exception:  # A corrupt archive raises many exception types, and none is a fault of the op.
        return None
    for array, leaf in zip(arrays, signature.leaves):
        if array.shape != leaf.shape or not is_allowed(array, leaf).all():
            return None
    return Points(signature, [array[None] for array in arrays])


def _match_signature(header: dict[str, Any], candidates: list[Signature]) -> Signature | None:
    """Several draws of a strategy can share one `key` text. The optional `key_digest` then selects among them."""
    matches = [
        signature for signature in candidates if signature.choice is not None or _format_key(signature) == header["key"]
    ]
    for signature in matches:
        if _compute_key_digest(signature) == header.get("key_digest"):
            return signature
    return matches[0] if matches else None


def _format_key(signature: Signature) -> str:
    """Return the header's `key`. Format 1 fixes this text, which omits static fields and depends on `repr`."""
    slots = [
        (strip_occurrence_suffix(slot.name), str(slot.dtype), slot.wrt) if isinstance(slot, Leaf) else repr(slot.value)
        for slot in signature.slots
    ]
    shapes = [(leaf.shape, leaf.via is None) for leaf in signature.leaves]
    return repr(slots) + repr(shapes)


def _compute_key_digest(signature: Signature) -> str:
    return hashlib.sha256(repr(signature.key).encode(errors="replace")).hexdigest()


def _list_input_names(signature: Signature) -> list[str]:
    return [strip_occurrence_suffix(name) for name in signature.names]


def _parse_choice(choice: dict[str, Any] | None) -> dict[str, Any] | None:
    """JSON stores the shape of a `*batch` as a list, and a choice holds it as a tuple."""
    if choice is None:
        return None
    return {name: tuple(value) if isinstance(value, list) else value for name, value in choice.items()}
