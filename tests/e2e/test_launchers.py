"""Training launchers, by stand-ins that treat their workers as they do. scripts/check-launchers runs the real ones."""

import shlex
import signal
import sys

import psutil
import pytest

from tests.processes import is_alive, wait_for

# Like torchrun, it dies of USR1, passes TERM on, and ends the other workers when one fails.
LAUNCHER = """
import os, signal, subprocess, sys, time
name, starts_sessions, *roles = sys.argv[-1].split()
if name != "-":
    open("/proc/self/comm", "w").write(name)
def start(role):
    return subprocess.Popen([sys.executable, "worker.py", role], start_new_session=starts_sessions == "setsid")
def end(*_):
    for worker in workers:
        worker.kill()
    sys.exit(1)
if "TERM" not in os.environ.get("DIES_OF", ""):
    signal.signal(signal.SIGTERM, end)
workers = list(map(start, roles))
while None in (codes := [worker.poll() for worker in workers]):
    if any(codes):
        end()
    time.sleep(float(os.environ.get("LOOKS_EVERY", 0.02)))
if os.environ.get("LINGERS"):
    time.sleep(600)
"""
WORKER = """
import multiprocessing, os, signal, sys, time
def say(word):
    os.write(1, f"{sys.argv[1]} {word}\\n".encode())
def load(started):
    open("/proc/self/comm", "w").write("pt_data_worker")
    started.send(None)
    time.sleep(600)
if __name__ == "__main__":
    context = multiprocessing.get_context(os.environ.get("START_METHOD", "fork"))
    ours, theirs = context.Pipe()
    (loader := context.Process(target=load, args=[theirs], daemon=True)).start()
    ours.recv()
    signals = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: (signals.append(number), say(signal.Signals(number).name)))
    say(f"ready {os.getppid()}")
    while not signals:
        time.sleep(0.01)
    if sys.argv[1] == "hasty":
        sys.exit(143)
    while not os.path.exists("may-finish"):
        time.sleep(0.01)
    say("saved" if loader.is_alive() else "lost its loader")
"""
either_signal = pytest.mark.parametrize("name", ["TERM", "USR1"])


@pytest.fixture
def launch(client, tmp_path):
    """Submits a command, and gives its job and the workers' parent once they are ready."""
    for name, source in {"torchrun": LAUNCHER, "accelerate": LAUNCHER, "other": LAUNCHER, "worker.py": WORKER}.items():
        (tmp_path / name).write_text(source)

    jobs = []

    def launch(command, workers, **options):
        argv = shlex.split(command.replace("python", sys.executable))
        jobs.append(job := client.submit_job(argv, cwd=tmp_path, grace="10m", **options))
        wait_for(lambda: job.logs().count("ready") == workers)
        return job, psutil.Process(int(job.logs().split()[2]))

    yield launch
    for job in jobs:
        job.cancel(now=True)


def events(job):
    return sorted(line for line in job.logs().splitlines() if "ready" not in line)


def finish(job, folder):
    (folder / "may-finish").touch()
    job.wait()
    return events(job)


@either_signal
@pytest.mark.parametrize(
    "command",
    [
        "python torchrun '- setsid a b'",
        "python accelerate launch '- same-group a b'",
        "python other 'pt_elastic setsid a b'",
        """sh -c "python torchrun '- setsid a b'; echo unreachable" """,
    ],
)
def test_a_launchers_workers_get_the_signal_once_in_its_place(launch, tmp_path, command, name):
    job, launcher = launch(command, 2, signal=name)
    job.cancel()
    wait_for(lambda: len(events(job)) == 2)
    assert is_alive(launcher)
    assert finish(job, tmp_path) == [f"a SIG{name}", "a saved", f"b SIG{name}", "b saved"]


@either_signal
def test_workers_that_an_unknown_launcher_leaves_by_dying_get_the_signal_and_the_grace(launch, tmp_path, name):
    job, launcher = launch("python other '- setsid a b'", 2, signal=name, env={"DIES_OF": "TERM"})
    job.cancel()
    wait_for(lambda: len(events(job)) == 2)
    assert not is_alive(launcher)
    assert finish(job, tmp_path) == [f"a SIG{name}", "a saved", f"b SIG{name}", "b saved"]


@either_signal
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_data_loaders_helpers_outlive_the_signal(launch, tmp_path, method, name):
    job, _ = launch("python worker.py a", 1, signal=name, env={"START_METHOD": method})
    job.cancel()
    wait_for(lambda: events(job))
    assert finish(job, tmp_path) == [f"a SIG{name}", "a saved"]


@either_signal
def test_a_filter_that_the_command_prints_into_outlives_the_signal(launch, tmp_path, name):
    job, _ = launch("sh -c 'python worker.py a 2>&1 | tee log'", 1, signal=name)
    job.cancel()
    wait_for(lambda: events(job))
    assert finish(job, tmp_path) == [f"a SIG{name}", "a saved"]


def test_helpers_that_a_dead_rank_leaves_do_not_hold_the_job_for_its_grace(launch):
    job, _ = launch("python worker.py a", 1, signal="USR2")
    job.cancel()
    assert (job.wait().exit_code, events(job)) == (128 + signal.SIGUSR2, [])


def test_a_launcher_is_paused_while_a_failed_workers_sibling_saves(launch, tmp_path):
    job, launcher = launch("python torchrun '- setsid a hasty'", 2, env={"LOOKS_EVERY": "5"})
    job.cancel()
    wait_for(lambda: launcher.status() == psutil.STATUS_STOPPED)
    assert finish(job, tmp_path) == ["a SIGTERM", "a saved", "hasty SIGTERM"]


@pytest.mark.parametrize("workers", ["", "a"])
def test_a_launcher_with_no_worker_left_gets_the_signal_itself(client, launch, tmp_path, workers):
    (tmp_path / "may-finish").touch()
    command = f"""sh -c "echo sh ready $$; exec python torchrun '- setsid {workers}'" """
    job, launcher = launch(command, 1 + len(workers), signal="USR1", env={"LINGERS": "1"})
    wait_for(lambda: "torchrun" in launcher.cmdline())
    job.cancel()
    assert job.wait().exit_code == 128 + signal.SIGUSR1


def test_run_passes_usr1_to_a_launchers_workers(cluster, launch, spawn, tmp_path):
    program = spawn("run", "--", sys.executable, "torchrun", "- setsid a", env=cluster.env, cwd=tmp_path)
    assert program.line().startswith("a ready")
    program.send_signal(signal.SIGUSR1)
    assert program.line() == "a SIGUSR1"
    (tmp_path / "may-finish").touch()
    assert program.output() == ["a saved"]


def environment(client, **options):
    job = client.submit_job(["env", "-0"], **options)
    job.wait()
    return dict(entry.split("=", 1) for entry in job.logs().split("\0")[:-1])


def test_only_gangs_lose_slurms_ranks_and_sizes_and_no_job_inherits_another_gangs(client, monkeypatch):
    slurm = {"SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NNODES", "SLURM_NTASKS_PER_NODE"}
    kept = {"SLURM_JOB_ID", "SLURM_TMPDIR", "SLURM_CPUS_PER_TASK", "PET_NPROC_PER_NODE"}
    outer = {"PET_NNODES", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "ACCELERATE_USE_CPU", "RANK"}
    for name in (*slurm, *kept, *outer, "LEASELET_JOB_ID"):
        monkeypatch.setenv(name, "77")

    def inherited(**options):
        return {name for name, value in environment(client, **options).items() if value == "77"}

    assert (inherited(), inherited(nodes=1), inherited(ranks=1)) == (slurm | kept, kept, kept)


def test_env_wins_over_what_leaselet_sets_and_drops(client):
    names = ("RANK", "PET_NNODES", "GROUP_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_NTASKS", "LEASELET_NODE")
    given = dict.fromkeys(names, "77") | {"MASTER_PORT": "1234"}
    seen = environment(client, nodes=1, env=given)
    assert {name: seen[name] for name in given} == given and seen["PET_MASTER_PORT"] == "1234"


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("torchrun --standalone x.py", {}, "--standalone would split"),
        ("python3 -u -m torch.distributed.run --nproc-per-node 2 --node_rank=0 x.py", {}, "--node-rank would split"),
        ("torchrun --nnodes 1 x.py", {}, "--nnodes=1, but the gang has 2 ranks"),
        ("torchrun --nnodes=1:4 x.py", {}, "--nnodes=1:4, but the gang has 2 ranks"),
        ("torchrun --nnodes=2 x.py", {"min_ranks": 1}, "has 1 to 2 ranks"),
        ("accelerate launch x.py --cpu", {}, "give it --cpu"),
        ("accelerate launch --cpu --num_processes 2 x.py", {}, "rank 0 on each rank's own node"),
        ("accelerate launch --machine_rank 0 x.py", {"gpus": 2}, "one --machine_rank in every rank"),
        ("torchrun --nnodes 2 -m x --standalone", {}, None),
        ("torchrun --nnodes 1:4 --rdzv-backend c10d x.py", {}, None),
        ("torchrun --standalone x.py", {"nodes": 1}, None),
        ("accelerate launch --cpu x.py --num_processes 2", {}, None),
        ("accelerate launch x.py", {"gpus": 1}, None),
        ("echo torchrun --standalone", {}, None),
    ],
)
def test_arguments_that_would_split_a_gang_are_refused(client, command, options, words):
    options = {"nodes": 2, "labels": {"no": "node"}} | options
    if words:
        with pytest.raises(ValueError, match=words):
            client.submit_job(command.split(), **options)
    else:
        assert client.submit_job(command.split(), **options).cancel().state == "cancelled"
