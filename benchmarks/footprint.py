"""What our own processes cost."""

import re
import statistics
import time
from pathlib import Path

from benchmarks.common import running, table
from benchmarks.plain_pods import PlainPods
from elasticjob.protocol.messages import AgentState, Intent, Phase, PodInfo, Standing
from tests.support.job import SCRIPT, Job
from tests.support.loopback import Caller, running_coordinator

WINDOW_SECONDS = 15
BUSY_STEP = "import hashlib; time.sleep = lambda _: hashlib.pbkdf2_hmac('sha256', b'', b'', 150_000)"


def mebibytes(status, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def cpu_seconds(cluster, pod):
    """Of the container's first process, with all of its threads."""
    nanoseconds = cluster.on_node(
        pod, "set -- $(echo $pids | xargs -n1 | sort -n); cut -d' ' -f1 /proc/$1/task/*/schedstat"
    )
    return sum(map(int, nanoseconds.split())) / 1e9


def _cpu_seconds_beside_the_script(cluster, pod):
    """Of all the container's threads but the busiest, which is the script's own."""
    nanoseconds = cluster.on_node(pod, "for p in $pids; do cut -d' ' -f1 /proc/$p/task/*/schedstat; done")
    return sum(sorted(map(int, nanoseconds.split()))[:-1]) / 1e9


def watching(cluster, repeats):
    """DDP steps of fixed work, with all watching on, against the same script under plain torchrun."""
    systems = {
        "Plain torchrun": lambda: PlainPods(cluster, "plain", 1, ["--model"], flags=["--standalone"]),
        "Our handler": lambda: Job(
            cluster, "watched", replicas=1, container={"command": ["torchrun", SCRIPT, "--model"]}
        ),
    }
    steps, shares = {name: [] for name in systems}, {name: [] for name in systems}
    for name, make in list(systems.items()) * repeats:
        job = make()
        job.order(0, BUSY_STEP, "start")
        with running(job):
            job.trains(1, steps=200)
            (pod,) = job.pods().values()
            cpu, since = _cpu_seconds_beside_the_script(cluster, pod), time.time()
            time.sleep(WINDOW_SECONDS)
            until = time.time()
            shares[name].append((_cpu_seconds_beside_the_script(cluster, pod) - cpu) / (until - since))
            times = [line["time"] for line in job.lines("step") if since < line["time"] < until]
            steps[name].append((times[-1] - times[0]) / (len(times) - 1))
    baseline = statistics.median(steps["Plain torchrun"])
    rows = [
        [
            name,
            f"{statistics.median(times) * 1e3:.1f} ms ({min(times) * 1e3:.1f}-{max(times) * 1e3:.1f})",
            f"{statistics.median(times) / baseline:.3f}",
            f"{statistics.median(shares[name]):.2%}",
        ]
        for name, times in steps.items()
    ]
    table(["Launcher", "Step: median (range)", "Against plain", "Share of a core beside the script"], rows)


def coordinator(cluster, repeats):
    """The real coordinator on loopback. In each round, the oldest of 8 simulated agents gives way to a new one."""
    with running_coordinator() as (process, port):
        boss, agents, memory = Caller(port), {}, {}
        for number in range(1, 1001):
            pods = [f"worker-{index}" for index in range(number, number + 8)]
            if number > 1:
                agents.pop(f"worker-{number - 1}").close()
            boss.send(Intent({pod: PodInfo(Standing.STARTING) for pod in pods}, 8, 8))
            for pod in pods:
                agents[pod] = agents.get(pod) or Caller(port, pod)
                agents[pod].send(AgentState("127.0.0.1", 8, master_port=1, ended=number - 1))
            for agent in agents.values():
                assignment = agent.until(
                    lambda orders, number=number: orders.assignment and orders.assignment.round == number
                ).assignment
                agent.send(AgentState("127.0.0.1", 8, Phase.RUNNING, ended=number - 1, assignment=assignment))
            boss.until(lambda view, number=number: view.round == number)
            if number in (10, 100, 1000):
                memory[number] = mebibytes(Path(f"/proc/{process.pid}/status").read_text())
    table(
        ["After round", "Memory", "Against round 10"],
        [[n, f"{m:.1f} MiB", f"{m / memory[10]:.3f}"] for n, m in memory.items()],
    )
