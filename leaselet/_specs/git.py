"""Asks git which of a folder's files belong to its repository."""

import os
import subprocess
from pathlib import Path

# These tie git to one repository or index, as in a hook, or change how it reads a path.
_OF_ANOTHER_REPOSITORY = frozenset(
    {"GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_IMPLICIT_WORK_TREE"}
    | {f"GIT_{kind}_PATHSPECS" for kind in ("LITERAL", "GLOB", "NOGLOB", "ICASE")}
)
_WAY_ROUND = "or give a copy of the folder that is in no repository"


class _NoRepository(Exception):
    pass


def nearest_checkout(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if os.path.lexists(above / ".git")), None)


def listed(folder: Path) -> set[str] | None:
    """The files that git lists in a folder, and the folders that it does not ignore, as relative paths.

    A submodule, a nested repository and a link are one entry each. None if the folder is in no repository, or is
    ignored whole. Raises ValueError if git is missing or refuses.
    """
    folder = folder.resolve()
    env = _environment(folder)
    if "GIT_DIR" not in env and nearest_checkout(folder) is None:
        return None
    try:
        top = Path(_git(folder, env, "rev-parse", "--show-toplevel").removesuffix("\n"))
    except _NoRepository:
        return None
    files = {name.removesuffix("/") for name in _git(folder, env, "ls-files", "-zco", "--exclude-standard").split("\0")}
    files -= {"", "."}

    def ignored(paths: list[Path]) -> set[Path]:
        # With "./", no name is taken for a pathspec's magic.
        asked = "".join(f"./{path.relative_to(top)}\0" for path in paths)
        answer = _git(top, env, "check-ignore", "--no-index", "--stdin", "-z", stdin=asked) if paths else ""
        return {top / name for name in answer.split("\0") if name}

    if not files and folder != top and ignored([folder]):
        return None
    kept = set(files)
    for name in files:
        while (name := name.rpartition("/")[0]) and name not in kept:
            kept.add(name)
    # git lists no empty folder, but a program may expect one to write in.
    level = [folder]
    while level:
        found = {path: str(path.relative_to(folder)) for parent in level for path in _subfolders(parent)}
        dropped = ignored([path for path, name in found.items() if name not in kept])
        level = [path for path, name in found.items() if path not in dropped and name not in files]
        kept.update(found[path] for path in level)
    return kept


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False) and entry.name != ".git"]


def _environment(folder: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY} | {"LC_ALL": "C"}
    # A work tree that has no .git of its own is known only by these two.
    if os.environ.get("GIT_DIR") and os.environ.get("GIT_WORK_TREE"):
        tree, checkout = Path(os.environ["GIT_WORK_TREE"]).resolve(), nearest_checkout(folder)
        if folder.is_relative_to(tree) and not (checkout and checkout.is_relative_to(tree)):
            env |= {"GIT_DIR": os.path.abspath(os.environ["GIT_DIR"]), "GIT_WORK_TREE": str(tree)}
    return env


def _git(folder: Path, env: dict[str, str], *arguments: str, stdin: str = "") -> str:
    problem = f"{str(folder)!r} is in a git repository, so only git can say which files a workdir has"
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, input=os.fsencode(stdin), capture_output=True)
    except OSError as error:
        raise ValueError(f"{problem}, and git cannot be run ({error.strerror}); install it, {_WAY_ROUND}") from None
    # check-ignore exits with 1 if nothing is ignored.
    if done.returncode == 0 or (done.returncode == 1 and arguments[0] == "check-ignore"):
        return os.fsdecode(done.stdout)
    if b"not a git repository (or any" in done.stderr:
        raise _NoRepository
    said = " ".join(done.stderr.decode(errors="replace").split()) or f"exit code {done.returncode}"
    raise ValueError(f"{problem}, and git refuses: {said}. Put that right, {_WAY_ROUND}")
