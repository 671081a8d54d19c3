"""Packs a folder to run in, less what git would ignore. The same files always give the same archive."""

import io
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from lease_core import limits
from lease_core.blobs.content import Content
from lease_core.errors import LimitExceeded
from lease_core.names import some
from lease_core.quantities import format_size

_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: str) -> Content:
    root = Path(folder)
    if not root.is_dir():
        raise ValueError(f"workdir {folder!r} is not a folder")
    paths: list[Path] = []
    sizes: Counter[str] = Counter()
    for path in _walk(root, _rules_above(root), (root.resolve(),)):
        paths.append(path)
        sizes[path.relative_to(root).parts[0]] += path.stat().st_size if path.is_file() else 0
        if sizes.total() > limits.MAX_WORKDIR_BYTES or len(paths) > limits.MAX_WORKDIR_FILES:
            limit = f"{format_size(limits.MAX_WORKDIR_BYTES)} or {limits.MAX_WORKDIR_FILES:,} files"
            largest = some((f"{name} ({format_size(size)})" for name, size in sizes.most_common(3)), 3)
            raise LimitExceeded(
                f"workdir {folder!r} has more than {limit}, mostly in {largest}; list some in .gitignore"
            )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as entries:
        for path in paths:
            _add(entries, path, path.relative_to(root).as_posix())
    return Content([archive.getbuffer()])


def _add(entries: zipfile.ZipFile, path: Path, name: str) -> None:
    if name.encode(errors="replace").decode() != name:
        raise ValueError(f"the workdir has a file whose name is not UTF-8: {name!a}; list it in .gitignore")
    if path.is_dir():
        entries.writestr(zipfile.ZipInfo(f"{name}/"), b"")
        return
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (0o755 if path.stat().st_mode & 0o100 else 0o644) << 16
    with path.open("rb") as source, entries.open(entry, "w") as target:
        shutil.copyfileobj(source, target)


def _walk(folder: Path, rules: _Rules, above: tuple[Path, ...]) -> Iterator[Path]:
    """A link is packed as what it points to. One that leads in a circle, or nowhere, is left out."""
    rules = [*rules, *_rules_in(folder)]
    for path in sorted(folder.iterdir()):
        if path.name in (".git", "__pycache__") or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any(passed.is_relative_to(path.resolve()) for passed in above):
            yield path
            yield from _walk(path, rules, (*above, path.resolve()))


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The nearest file that has a say decides."""
    slash = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_in(folder: Path) -> _Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    patterns: list[Any] = []
    for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:
            # As git does.
            continue
    return [(folder, GitIgnoreSpec(patterns))]


def _rules_above(root: Path) -> _Rules:
    """Those of the repository that the folder is in, unless they ignore the folder itself."""
    top = next((folder for folder in (root, *root.parents) if os.path.lexists(folder / ".git")), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_in(folder)]
    return [] if _is_ignored(root, rules) else rules
