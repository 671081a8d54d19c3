"""A workdir has the files that git lists."""

import io
import os
import shutil
import subprocess
import zipfile

import pytest

from leaselet._specs.service import read_service
from leaselet._specs.workdir import pack

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def _own_git_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text(f"[user]\nname = a\nemail = a@b\n[core]\nexcludesFile = {tmp_path}/excludes\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True).stdout.decode()


def make(folder, *names, ignore=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    if ignore is not None:
        (folder / ".gitignore").write_text(ignore)
    return folder


def repository(folder, *names, ignore=None):
    git(make(folder, *names, ignore=ignore), "init")
    return folder


def entries(folder):
    with zipfile.ZipFile(io.BytesIO(b"".join(pack(str(folder)).chunks()))) as archive:
        return archive.namelist()


def files(folder):
    return sorted(name for name in entries(folder) if not name.endswith(("/", ".gitignore")))


@pytest.mark.parametrize("kind", [repository, make])
@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("*\n!*/\n!*.py\n", "a.py src/b.py src/deep/c.py"),
        ("*\n!*.py\n", "a.py"),
        ("/*\n!/src/\n/src/*\n!/src/deep\n", "src/deep/c.py src/deep/d.txt"),
        ("*.txt\n!src\n!deep/\n", "a.py src/b.py src/deep/c.py"),
        ("src/**\n!src/b.py\n", "a.py a.txt src/b.py"),
        ("src/\n!src/b.py\n", "a.py a.txt"),
        ("**/deep/*.py\na.py/\n*.txt  \n#b.py\n", "a.py src/b.py"),
    ],
)
def test_the_rules_mean_the_same_in_a_repository_and_outside(tmp_path, kind, rules, kept):
    names = ["a.py", "a.txt", "src/b.py", "src/b.txt", "src/deep/c.py", "src/deep/d.txt"]
    assert files(kind(tmp_path / "r", *names, ignore=rules)) == kept.split()


def test_private_rules_the_index_and_odd_names(tmp_path):
    odd = ["a b", "new\nline", 'quo"te', "back\\slash", ":(top)x/y", "*/z", "-rf", "é"]
    root = repository(tmp_path / "r", *odd, "forced.log", "x.log", "deleted", "mine", "secrets/key", ignore="*.log")
    git(root, "add", "-f", "forced.log", "deleted")
    (root / "deleted").unlink()
    (root / ".git/info").mkdir(exist_ok=True)
    (root / ".git/info/exclude").write_text("mine")
    (tmp_path / "excludes").write_text("secrets/")
    assert files(root) == sorted([*odd, "forced.log"]) and "secrets/" not in entries(root)
    assert files(root / ":(top)x") == ["y"]


def test_a_folder_that_is_not_ignored_is_there_even_if_it_is_empty(tmp_path):
    root = repository(tmp_path / "r", "logs/a.log", "build/x", ignore="*.log\nbuild\n.gitignore")
    make(root / "out/deep"), make(root / "out/build"), make(root / ":!odd")
    assert entries(root) == [":!odd/", "logs/", "out/", "out/deep/"]


def test_a_subfolder_has_the_repositorys_rules_unless_they_ignore_it(tmp_path):
    root = repository(tmp_path / "r", "src/a", "src/a.log", "out/run/a.log", "out/run/b", ignore="*.log\n/out")
    make(root / "out/run", ignore="b")
    (tmp_path / "link").symlink_to(root / "src")
    assert (files(root / "src"), files(tmp_path / "link")) == (["a"], ["a"])
    assert (files(root / "out"), files(root / "out/run")) == (["run/a.log"], ["a.log"])


def test_submodules_nested_repositories_and_linked_worktrees(tmp_path):
    library = repository(tmp_path / "library", "lib.py", ignore="*.o")
    git(library, "add", "."), git(library, "commit", "-m", "first")
    root = repository(tmp_path / "r", "main.py")
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", library, "sub")
    git(root, "add", "."), git(root, "commit", "-m", "first")
    make(root / "sub", "new.py", "lib.o")
    repository(root / "vendor/nested", "kept", "dropped", ignore="dropped")
    assert files(root) == [".gitmodules", "main.py", "sub/lib.py", "sub/new.py", "vendor/nested/kept"]
    git(root, "worktree", "add", tmp_path / "tree")
    (root / ".git/info").mkdir(exist_ok=True)
    (root / ".git/info/exclude").write_text("mine")
    assert entries(make(tmp_path / "tree", "mine", "new")) == [".gitmodules", "main.py", "new", "sub/"]


def test_a_repository_inside_a_plain_folder_keeps_its_private_rules(tmp_path):
    repository(tmp_path / "plain/r", "a", "mine")
    (tmp_path / "excludes").write_text("mine")
    assert files(tmp_path / "plain") == ["r/a"]


def test_links_are_followed(tmp_path):
    root = repository(tmp_path / "r", "src/a", "src/mine", ignore="*.log")
    (tmp_path / "excludes").write_text("mine")
    outside = make(tmp_path / "outside", "b", "b.log")
    for name, target in {"data": outside, "same": "src", "one": "src/a", "loop": ".", "dangling": "no"}.items():
        (root / name).symlink_to(target)
    assert files(root) == ["data/b", "one", "same/a", "src/a"]


def test_the_variables_of_another_repositorys_hook_change_nothing(tmp_path, monkeypatch):
    root, other = repository(tmp_path / "r", "a", "b.log", "c.log", ignore="*.log"), repository(tmp_path / "other")
    git(root, "add", "-f", "b.log")
    hook = {"DIR": other / ".git", "WORK_TREE": other, "INDEX_FILE": other / ".git/index", "LITERAL_PATHSPECS": 1}
    for name, value in hook.items():
        monkeypatch.setenv(f"GIT_{name}", str(value))
    assert entries(make(root, "empty/x.log")) == [".gitignore", "a", "b.log", "empty/"]


def test_a_work_tree_that_only_variables_name(tmp_path, monkeypatch):
    root, store = make(tmp_path / "tree", "a", "mine"), repository(tmp_path / "store")
    (tmp_path / "excludes").write_text("mine")
    monkeypatch.setenv("GIT_DIR", str(store / ".git")), monkeypatch.setenv("GIT_WORK_TREE", str(root))
    assert files(root) == ["a"]


def test_without_git_a_repository_is_refused_and_a_plain_folder_is_not(tmp_path, monkeypatch):
    root = repository(tmp_path / "r", "a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"git cannot be run .*; install it"):
        pack(str(root))
    assert files(make(tmp_path / "plain", "a")) == ["a"]


def test_gits_refusal_is_passed_on(tmp_path):
    (repository(tmp_path / "r", "a") / ".git/index").write_text("damaged")
    with pytest.raises(ValueError, match=r"git refuses: .*index"):
        pack(str(tmp_path / "r"))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a repository to another user")
def test_another_users_repository_is_refused_as_git_does(tmp_path):
    os.chown(root := repository(tmp_path / "r", "a"), 12345, 12345)
    with pytest.raises(ValueError, match=r"git refuses: .*safe\.directory"):
        pack(str(root))


def test_a_service_with_a_workdir_keeps_the_revision_that_release_0_1_gave_it(tmp_path):
    root = repository(tmp_path / "r", "a-b", "a/b", "logs/x.log", ignore="*.log\n")
    (root / "serve.py").write_text("1"), (root / "a/b").write_text("2")
    service = {"name": "chat", "roles": {"server": {"command": ["python", "serve.py"], "workdir": str(root)}}}
    assert read_service(service, lambda content: None).template.revision == "bdaa3a90"
