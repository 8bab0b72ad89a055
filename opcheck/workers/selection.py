"""The files and ops that a run checks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opcheck.findings import LoadError
from opcheck.settings import SpecError, validate_choices
from opcheck.spec.discovery import SpecFinder
from opcheck.workers.messages import OpInfo
from opcheck.workers.op_selector import parse_selector, unescape_text


@dataclass
class Selection:
    files: dict[str, list[str] | None] = field(default_factory=dict)  # The requested op names, or None for all.
    exclusions: dict[Path, str] = field(default_factory=dict)  # Why discovery did not load each of these files.
    keyword: str = ""
    shard: tuple[int, int] = (1, 1)  # The shard's number, from 1, and the shard count.
    match_count: int = 0  # The ops that have matched so far, in all shards.
    _seen_identities: set[Hashable] = field(default_factory=set)

    @classmethod
    def from_arguments(
        cls,
        arguments: Sequence[str],
        keyword: str = "",
        shard: tuple[int, int] = (1, 1),
        pythonpath: Sequence[str] = (),
    ) -> Selection:
        """Each of `arguments` is a file, a directory, or `file.py::op`."""
        selection = cls(keyword=keyword, shard=shard)
        display_paths: dict[Path, str] = {}  # The first spelling of each file, by its resolved path.
        finder = SpecFinder(Path.cwd(), pythonpath)
        exclusions: dict[Path, str] = {}
        for argument in arguments:
            path, op_name = parse_selector(argument)
            spec_paths, directory_exclusions = finder.search_directory(path) if path.is_dir() else ([path], {})
            exclusions |= directory_exclusions
            for spec_path in spec_paths:
                file = display_paths.setdefault(spec_path.resolve(), str(spec_path))
                op_names = selection.files.get(file, [])
                selection.files[file] = [*op_names, op_name] if op_name and op_names is not None else None
        selection.exclusions = {
            path: reason for path, reason in exclusions.items() if path.resolve() not in display_paths
        }
        return selection

    def select_ops(self, file: str, ops: list[OpInfo]) -> tuple[list[OpInfo], list[LoadError]]:
        """Return the ops of `file` to check. Call it in the order of `files`, since sharding is round-robin."""
        op_names = [op.name for op in ops]
        requested_names = [name if name in op_names else unescape_text(name) for name in self.files[file] or ()]
        errors = []
        try:
            validate_choices("op", requested_names, op_names)
        except SpecError as error:
            errors.append(LoadError(file, str(error)))

        shard_number, shard_count = self.shard
        selected_ops = []
        for op in ops:
            is_requested = not requested_names or op.name in requested_names
            if not is_requested or self.keyword not in op.name or op.identity in self._seen_identities:
                continue
            self._seen_identities.add(op.identity)
            if self.match_count % shard_count == shard_number - 1:
                selected_ops.append(op)
            self.match_count += 1
        return selected_ops, errors
