"""Commands that start and stop the cluster's own processes."""

import contextlib
import fcntl
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from lease_core import limits
from lease_core.addresses import DEFAULT_PORT, DEFAULT_WEB_PORT, LOOPBACK, join_address, split_address
from lease_core.errors import LeaseletError
from lease_core.names import check_name
from lease_core.process_config import AgentConfig, HeadConfig
from lease_core.quantities import check_count, parse_duration, parse_size
from leaselet._connection import discovery
from leaselet._local_processes import LocalProcesses, command_for, node_sizes
from leaselet.cli.common import address_option, find_cluster, read_numbers, read_pairs, tls_options, token_option

_STOP_TIMEOUT_S = 10.0
_blob_space_option = click.option(
    "--blob-space", metavar="SIZE", help="The most that it may hold. [default: half of what is free]"
)


@click.command()
@click.option("--nodes", "count", type=int, default=1, show_default=True, help="How many agents to start.")
@click.option("--cpus", type=float, help="For each node. [default: the machine's]")
@click.option("--gpus", type=int, help="For each node; pretend ones if there are none. [default: the machine's]")
def up(count: int, cpus: float | None, gpus: int | None) -> None:
    """Start a cluster on this machine, in the background."""
    sizes, count = node_sizes(cpus, gpus), check_count("--nodes", count)
    with _home_lock():
        background = discovery.read_background()
        if background and any(map(_is_running, background.processes)):
            raise LeaseletError(f"a cluster is already up at {background.address}; stop it first with `leaselet down`")
        logs = discovery.home() / "up"
        logs.mkdir(exist_ok=True)
        for old in (*logs.glob("head.*"), *logs.glob("agent-*.log")):
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
        launcher = LocalProcesses(discovery.ensure_token(discovery.token_path()), logs, parent_pid=None)
        try:
            launcher.start_head(logs)
            for number in range(count):
                launcher.start_agent(f"node-{number + 1}", **sizes)
            for child in launcher.children:
                child.wait_until_ready()
            processes = [(child.pid, _started_at(child.pid) or 0) for child in launcher.children]
            discovery.write_background(discovery.Background(launcher.address, processes))
        except BaseException:
            launcher.close()
            raise
    click.echo(
        f"A cluster of {count} {'node' if count == 1 else 'nodes'} is up at {launcher.address}, with logs in {logs}."
    )
    click.echo("`leaselet.connect()` and the other commands find it by themselves. Stop it with `leaselet down`.")
    click.echo("`leaselet dashboard` prints the address of a page that shows it.")
    if (other := os.environ.get("LEASELET_ADDRESS")) and other != launcher.address:
        click.echo("LEASELET_ADDRESS is set to another cluster, and comes first: unset it to use this one.", err=True)


@click.command()
def down() -> None:
    """Stop the cluster that `up` started, and all that runs on it."""
    with _home_lock():
        background = discovery.read_background()
        if background is None:
            click.echo("No cluster is up.")
            return
        for number in (signal.SIGQUIT, signal.SIGKILL):
            for process in filter(_is_running, background.processes):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process[0], number)
                    os.kill(process[0], signal.SIGCONT)
            until = time.monotonic() + _STOP_TIMEOUT_S
            while any(map(_is_running, background.processes)) and time.monotonic() < until:
                time.sleep(0.02)
        discovery.background_path().unlink()
    click.echo("The cluster is down.")


@click.command()
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default=join_address(LOOPBACK, DEFAULT_PORT),
    show_default=True,
    help="Use 0.0.0.0 as the host to let other machines join.",
)
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="The cluster's token, made if the file is missing. [default: LEASELET_TOKEN, or LEASELET_HOME/token]",
)
@click.option(
    "--store",
    metavar="PATH|URL",
    envvar="LEASELET_STORE",
    help="A SQLite file, or a postgresql:// URL that standby heads share. "
    "[default: LEASELET_STORE, or LEASELET_HOME/head.db]",
)
@click.option(
    "--dashboard",
    metavar="HOST:PORT",
    help=f"Where to serve the dashboard and /metrics. [default: {LOOPBACK}:{DEFAULT_WEB_PORT}, or else a free port]",
)
@click.option("--blob-dir", metavar="DIRECTORY", help="For stored values and workdirs. [default: beside the store]")
@_blob_space_option
@tls_options
def head(
    listen: str,
    token_file: Path | None,
    store: str | None,
    dashboard: str | None,
    blob_dir: str | None,
    blob_space: str | None,
) -> None:
    """Run the head of a cluster, or a standby for it."""
    host, port = split_address("--listen", listen)
    if dashboard is not None:
        split_address("--dashboard", dashboard)
    if token_file is None and os.environ.get("LEASELET_TOKEN"):
        token, source = discovery.find_token(), "this head's LEASELET_TOKEN"
    else:
        token_file = token_file or discovery.token_path()
        token, source = discovery.ensure_token(token_file), str(token_file)
    lines = ["The head is at {address}. To add a machine, run there:", ""]
    if sys.stdout.isatty():
        lines += [f"    LEASELET_TOKEN={shlex.quote(token)} leaselet agent --address {{address}}", ""]
    else:
        lines += ["    leaselet agent --address {address} --token-file FILE", "", f"FILE is a copy of {source}."]
    if host in (LOOPBACK, "localhost", "::1"):
        lines.append(
            f"Only this machine can reach it. For others, start it with --listen 0.0.0.0:{port or DEFAULT_PORT}."
        )
    store = store or str(discovery.home() / "head.db")
    blobs = _blob_settings(blob_dir or (str(discovery.home() / "blobs") if "://" in store else None), blob_space)
    _become(HeadConfig(token=token, listen=listen, banner="\n".join(lines), store=store, dashboard=dashboard, **blobs))


@click.command()
@address_option
@token_option
@click.option("--name", help="[default: the host's name]")
@click.option("--listen", metavar="HOST:PORT", help="[default: a free port, on the interface that reaches the head]")
@click.option("--advertise", metavar="HOST", help="The host that clients and other agents are to dial.")
@click.option("--cpus", type=float, help="[default: what affinity and cgroups allow]")
@click.option("--gpus", type=int, help="Pretend ones if there are none. [default: those visible]")
@click.option("--memory", metavar="SIZE", help="Such as 64GiB. [default: what the machine and cgroups allow]")
@click.option("--slots", type=int, help="The most live leases. [default: 64, or 4 a CPU if that is more]")
@click.option("--resource", "resources", metavar="NAME=AMOUNT", multiple=True, help="A custom resource.")
@click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, help="A label for requests to select on.")
@click.option(
    "--term-deadline",
    metavar="DURATION",
    default=f"{limits.SIGTERM_DEADLINE_S:g}s",
    show_default=True,
    help="The deadline of the drain that SIGTERM starts, or a spot notice that has no time in it.",
)
@click.option(
    "--join-timeout",
    metavar="DURATION",
    default=f"{limits.JOIN_TIMEOUT_S:g}s",
    show_default=True,
    help="How long to wait for the head at the start. Once joined, the agent waits for ever.",
)
@click.option("--spot", type=click.Choice(["aws", "gcp", "azure"]), help="Drain at this cloud's spot notice.")
@click.option("--spot-url", metavar="URL", help="The cloud's metadata service. [default: its link-local address]")
@click.option("--blob-dir", metavar="DIRECTORY", help="Where to make its cache. [default: the temporary folder]")
@_blob_space_option
@tls_options
def agent(
    address: str | None,
    token_file: Path | None,
    name: str | None,
    listen: str | None,
    advertise: str | None,
    resources: tuple[str, ...],
    labels: tuple[str, ...],
    term_deadline: str,
    join_timeout: str,
    spot: str | None,
    spot_url: str | None,
    blob_dir: str | None,
    blob_space: str | None,
    **sizes: Any,
) -> None:
    """Run an agent, which makes this machine a node."""
    amounts = read_numbers("--resource", resources)
    settings = node_sizes(**sizes, resources=amounts, labels=read_pairs("--label", labels))
    if listen is not None:
        split_address("--listen", listen)
    if advertise is not None:
        advertise, port = split_address("--advertise", advertise, default_port=-1)
        if port >= 0:
            raise ValueError("--advertise takes a host alone; the port is the one in --listen")
    if spot_url is not None and not spot:
        raise ValueError("--spot-url needs --spot, to say which cloud it is")
    settings |= _blob_settings(blob_dir, blob_space) | {
        "spot": spot,
        "spot_url": None if spot_url is None else _check_spot_url(spot_url),
        "name": None if name is None else check_name("--name", name),
        "term_deadline_s": parse_duration("--term-deadline", term_deadline),
        "join_timeout_s": parse_duration("--join-timeout", join_timeout),
    }
    head_address, token = find_cluster(address, token_file)
    _become(AgentConfig(token=token, head=head_address, listen=listen, advertise=advertise, **settings))


@click.command()
@token_option
def ca(token_file: Path | None) -> None:
    """Print the cluster's CA certificate."""
    from lease_core.auth.certificates import authority

    click.echo(authority(discovery.read_token(token_file) if token_file else discovery.find_token()), nl=False)


def _check_spot_url(url: str) -> str:
    with contextlib.suppress(ValueError):
        if url.startswith("http://"):
            return f"http://{join_address(*split_address('', url.removeprefix('http://').rstrip('/'), 80))}"
    raise ValueError(f"--spot-url must be http://HOST or http://HOST:PORT, not {url!r}")


def _blob_settings(folder: str | None, space: str | None) -> dict[str, Any]:
    return {
        "blob_folder": folder and os.path.abspath(folder),
        "blob_bytes": None if space is None else parse_size("--blob-space", space),
    }


def _become(launch: HeadConfig | AgentConfig) -> NoReturn:
    """The same pid goes on, so signals and the exit code need no passing along."""
    os.execve(sys.executable, command_for(launch), launch.environment())


@contextlib.contextmanager
def _home_lock() -> Iterator[None]:
    with (discovery.make_home() / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def _started_at(pid: int) -> int | None:
    """In clock ticks since boot, which no change of the clock moves. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


def _is_running(process: tuple[int, int]) -> bool:
    return _started_at(process[0]) == process[1]
