"""Metrics, events, traces, progress bars and completion."""

import contextlib
import itertools
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.test_dashboard import url_of
from tests.processes import OWN_PATH, Program, cli, fetch, queued, reserved_address, states, wait_for


def samples_of(text):
    families = text_string_to_metric_families(text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_count_what_there_is_and_name_no_node_user_or_job(start, monkeypatch):
    monkeypatch.setenv("LEASELET_USER", "somebody")
    cluster = start(nodes=2, cpus=2, memory="1GiB")
    client, url = cluster.client(), url_of(cluster, "--metrics")
    client.set_queue("research")
    client.submit_job(["false"]).wait()
    client.lease(node="node-2")
    client.drain("node-2", deadline=0)
    client.lease(cpus=1.5, memory="1MiB", queue="research")
    for _ in range(3):
        client.request_lease(cpus=2)
    wait_for(lambda: len(queued(client)) == 3)
    text = fetch(url).text
    expected = {
        ("leaselet_nodes", "alive"): 1,
        ("leaselet_nodes", "drained"): 1,
        ("leaselet_nodes", "lost"): 0,
        ("leaselet_leases", "running"): 1,
        ("leaselet_leases", "queued"): 3,
        ("leaselet_jobs", "failed"): 1,
        ("leaselet_capacity_cpus",): 4,
        ("leaselet_used_cpus",): 1.5,
        ("leaselet_used_memory_bytes",): 2**20,
        ("leaselet_queue_held_cpus", "research"): 1.5,
        ("leaselet_queue_deserved_cpus", "default"): 2.5,
        ("leaselet_queue_waiting_cpus", "default"): 6,
        ("leaselet_leases_ended_total", "killed"): 1,
        ("leaselet_leases_ended_total", "returned"): 1,
        ("leaselet_events_total", "node joined"): 2,
    }
    assert {name: samples_of(text)[name] for name in expected} == expected
    assert samples_of(text)["leaselet_longest_wait_seconds",] > 0 and not re.search("node-|job-|somebody", text)
    manual = (Path(__file__).parents[2] / "docs/watching.md").read_text()
    stems = {re.sub("_(cpus|gpus|memory_bytes)$", "_*", name) for name, *_ in samples_of(text) if "leaselet" in name}
    assert [stem for stem in stems if f"`{stem}`" not in manual] == []


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_finds_no_fault(cluster):
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=fetch(url_of(cluster, "--metrics")).text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_events_are_listed_and_followed_through_a_restart(start, spawn):
    cluster = start(nodes=2, cpus=1)
    client, follower = cluster.client(), spawn("events", "-f", "--json", env=cluster.env)
    client.lease(node="node-1")
    client.drain("node-1", deadline=0, message="new fans")
    events = json.loads("".join(cli("events", "--json", env=cluster.env).output()))
    assert [event["event"] for event in events[:2]] == ["node joined"] * 2
    ended, drained = (next(e for e in events if e["event"] == kind) for kind in ("lease ended", "node drained"))
    assert (ended["node"], ended["cause"], drained["killed"], drained["message"]) == ("node-1", "killed", 1, "new fans")
    assert 0 < (datetime.now(UTC) - datetime.fromisoformat(drained["time"])).total_seconds() < 120
    assert [json.loads(follower.line()) for _ in events] == events
    assert re.search(r'node drained +node=node-1 .* message="new fans"', cli("events", env=cluster.env).output()[-1])
    cluster.head.restart()
    assert [json.loads(follower.line())["event"] for _ in range(2)] == ["node joined"] * 2


def test_a_trace_has_every_lease_however_short_and_shows_a_drain(start, tmp_path):
    cluster = start(nodes=2, cpus=2)
    client = cluster.client()
    short = []
    for _ in range(10):
        for lease in [client.lease(node="node-2"), client.lease(node="node-2")]:
            short.append(lease.id)
            lease.release()
    job = client.submit_job(["sleep", "999"], prefer_node="node-1")
    wait_for(lambda: job.status().nodes)
    client.drain("node-1", deadline=20)
    wait_for(lambda: job.status().nodes == ("node-2",))
    assert "Wrote 22 leases" in cli("trace", tmp_path / "t.json", env=cluster.env).output()[0]
    entries = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in entries if e["name"] == "process_name"}
    slices = sorted((e for e in entries if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"]))
    assert sorted(e["args"]["lease"] for e in slices if e["cat"] == "raw") == sorted(short)
    assert [(names[e["pid"]], e["name"], e["args"]["outcome"]) for e in slices if e["cat"] == "command"] == [
        ("node-1", "job-1", "revoked"),
        ("node-1", "revoking", "revoked"),
        ("node-2", "job-1", "still held"),
    ]
    for a, b in itertools.combinations(slices, 2):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] or b["name"] == "revoking"
    assert ("node-1", "node drained") in [(names[e["pid"]], e["name"]) for e in entries if e["ph"] == "i"]
    latest = json.loads("".join(cli("trace", "-", "--last", "0s", env=cluster.env).output()))["traceEvents"]
    assert [e["name"] for e in latest if e["ph"] != "M"] == ["job-1"]
    refused = cli("trace", tmp_path / "no" / "t.json", env=cluster.env).finish()
    assert refused.returncode == 1 and "No such file" in refused.err


class Terminal:
    """Runs a command whose stderr is a terminal."""

    def __init__(self, command, env):
        self._ours, theirs = pty.openpty()
        self.program = Program(command, env | {"TERM": "xterm", "COLUMNS": "120"}, stderr=theirs)
        os.close(theirs)
        self._shown = b""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError), open(self._ours, "rb", buffering=0) as screen:
            while data := screen.read(4096):
                self._shown += data

    def shows(self, pattern):
        return re.search(pattern, re.sub(r"\x1b\[[0-9;?]*\w", "", self._shown.decode(errors="replace")))

    def output(self):
        self.program.finish()
        self._reader.join()
        assert self.program.returncode == 0, self._shown
        return self.program.out.splitlines()


def at_terminal(cluster, *args):
    return Terminal([sys.executable, "-m", "leaselet", *args], cluster.env)


def test_drain_wait_and_apply_show_bars_on_a_terminal(start, gate, tmp_path):
    cluster = start(cpus=4)
    client, held = cluster.client(), f"until [ -e {gate.folder}/open ]; do sleep 0.05; done"
    job = client.submit_job(["sh", "-c", f"[ $LEASELET_ARRAY_INDEX != 2 ] || {held}"], array=3)
    serve = f"{held}; exec {sys.executable} -m http.server -b 127.0.0.1 $PORT"
    (tmp_path / "s.toml").write_text(f'name = "chat"\n[roles.a]\ncommand = ["sh", "-c", "{serve}"]\nready.tcp = true')
    waiting, applying = (
        at_terminal(cluster, "wait", job.id),
        at_terminal(cluster, "apply", tmp_path / "s.toml", "--wait"),
    )
    wait_for(lambda: waiting.shows("job-1 [━╸╺ ]+ 2/3 .* 1 running") and applying.shows("chat [━╸╺ ]+ 0/1 .* starting"))
    gate.open()
    assert waiting.output() == [] and applying.output()[0].startswith("chat is ready")
    client.service("chat").delete()
    first, second = client.lease(), client.lease()
    draining = at_terminal(cluster, "drain", "node-1", "--deadline", "10m")
    first.revoked.wait()
    first.release()
    wait_for(lambda: draining.shows(r"Draining node-1 [━╸╺ ]+ 1/2 .* leases, 9m"))
    wait_for(lambda: draining.shows("\rnode-1 is still held by"))
    second.release()
    assert draining.output() == ["node-1 is drained: 0 requeued, 2 revoked, 0 killed"]


@pytest.mark.parametrize(
    "total",
    [
        "sum(leaselet.Executor().map(abs, range(50), progress=True))",
        "sum(leaselet.Executor().map(abs, (n for n in range(50)), progress=True, buffersize=2, chunksize=7))",
        "asyncio.run(main())",
    ],
)
def test_map_shows_a_bar_only_on_a_terminal(cluster, total):
    source = f"""
import asyncio, leaselet
async def main():
    async with leaselet.aio.connect() as client:
        return sum([n async for n in client.executor().map(abs, range(50), progress=True, ordered=False)])
print({total})"""
    terminal = Terminal([sys.executable, "-c", source], cluster.env)
    assert terminal.output() == Program([sys.executable, "-c", source], cluster.env).output() == ["1225"]
    assert terminal.shows("abs ━+ 50/50")


def completions(line, env):
    words = f"COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))"
    source = f'eval "$(leaselet completion bash)"; {words}; _leaselet_completion leaselet; echo "${{COMPREPLY[@]}}"'
    path = {"PATH": OWN_PATH}
    return Program(["bash", "-c", source], env | path).output()[0].split()


def test_bash_completes_commands_flags_and_the_clusters_names(cluster, client):
    assert completions("leaselet dra", {}) == ["drain"]
    assert completions("leaselet agent --spot a", {}) == ["aws", "azure"]
    assert completions("leaselet drain no", cluster.env) == list(states(client))
    assert completions("leaselet run -q d", cluster.env) == ["default"]
    with reserved_address() as nowhere:
        assert completions("leaselet why n", cluster.env | {"LEASELET_ADDRESS": nowhere}) == []
    assert completions("leaselet why n", {}) == []
