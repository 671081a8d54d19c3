"""Parses every Python file in a folder on three nodes, and drains one of them halfway."""

import ast
import sys
import sysconfig
import time
import warnings
from collections import Counter
from concurrent.futures import as_completed
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, track
from rich.table import Table

import leaselet

console = Console(highlight=False, markup=False)


def count_syntax_nodes(path: Path) -> int | None:
    """None for a file that cannot be read or parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return sum(1 for _ in ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def parse_on_node(path: Path) -> tuple[int | None, str, int]:
    lease = leaselet.context()
    return count_syntax_nodes(path), lease.node, lease.attempt


def find_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*.py") if path.is_file())
    return sorted(path for path in found if "site-packages" not in path.relative_to(folder).parts)


def parse_on_cluster(files: list[Path]) -> list[int | None]:
    with leaselet.LocalCluster(nodes=3, cpus=1) as cluster, cluster.client() as client, client.executor() as pool:
        leaving = cluster.nodes[0].name
        futures = [pool.submit(parse_on_node, path) for path in files]
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
            finishing = progress.track(as_completed(futures), len(futures), description="On three nodes")
            for done, _ in enumerate(finishing, 1):
                if done == (len(files) + 1) // 2:
                    started = time.monotonic()
                    drain = client.drain(leaving, deadline=30)
                    drain_ms = 1000 * (time.monotonic() - started)
                    before = {future for future in futures if future.done()}
                    console.print(f"Halfway: drained {leaving} in {drain_ms:.0f} ms.")
        nodes = client.nodes()

    parsed = Counter((future.result()[1], future in before) for future in futures)
    table = Table("Node", "State", "Files up to the drain", "Files after it")
    for node in nodes:
        table.add_row(node.name, node.state, str(parsed[node.name, True]), str(parsed[node.name, False]))
    console.print(table)
    console.print(f"Leases of {leaving}: {drain.requeued} requeued, {drain.revoked} revoked, {drain.killed} killed.")
    console.print(f"Calls that were still to run, and went to the other nodes: {len(files) - len(before)}.")
    console.print(f"Calls that ran more than once: {sum(future.result()[2] > 1 for future in futures)}.")
    return [future.result()[0] for future in futures]


def main() -> None:
    if len(sys.argv) > 2 or sys.argv[1:] in (["-h"], ["--help"]):
        sys.exit(f"{__doc__}\n\nUsage: scripts/demo [FOLDER]    (default: Python's standard library)")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else sysconfig.get_path("stdlib")).absolute()
    if not folder.is_dir():
        sys.exit(f"Error: {str(folder)!r} is not a folder.")
    if not (files := find_files(folder)):
        sys.exit(f"Error: there is no .py file in {str(folder)!r}.")
    console.print(f"Parsing {len(files):,} files in {str(folder)!r}.")
    counts = parse_on_cluster(files)
    serial = [count_syntax_nodes(path) for path in track(files, "Serially      ", console=console)]
    for name, answer in (("Cluster", counts), ("Serial ", serial)):
        console.print(f"{name}: {sum(filter(None, answer)):,} syntax nodes; {answer.count(None)} files do not parse.")
    if counts != serial:
        sys.exit("The answers differ.")
    console.print("The answers match, file by file.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
