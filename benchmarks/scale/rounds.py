"""Rounds of simulated agents, through the real coordinator on loopback."""

import asyncio
import json
import statistics
import time
from pathlib import Path

from benchmarks.common import table
from benchmarks.footprint import mebibytes
from elasticjob.protocol import wire
from elasticjob.protocol.messages import VERSION, AgentState, Beat, Hello, Intent, Phase, PodInfo, Standing
from elasticjob.protocol.summaries import RankSummary, Schedule, Summary, seconds_between_summaries
from tests.support.loopback import running_coordinator

ROUNDS = 9
REST_SECONDS = 12
_STATE = json.loads(wire.encode(AgentState("127.0.0.1", 8, master_port=1, contact_port=1)))["AgentState"]
_TRAINING = RankSummary(
    step=5000,
    taken=5000,
    step_seconds=0.123456,
    wait_share=0.123,
    replicas=0,
    checksums={str(taken): 2.718281828459045 for taken in (0, 1, *range(4936, 5000, 8))},
    schedule=Schedule(4096, 100_000, 0.001, world_size=8000),
)
_RANK = json.loads(wire.encode(Summary(1, [_TRAINING])))["Summary"]["ranks"][0]


class Agent(asyncio.Protocol):
    """Stops when its round ends, and runs when it is assigned. It skips our checks of types, to save CPU time."""

    def __init__(self, pod, on_assignment):
        self.pod, self.on_assignment, self.state, self.buffer = pod, on_assignment, dict(_STATE), b""
        self.summary_at = 0.0

    def connection_made(self, transport):
        self.transport = transport
        transport.write(wire.encode(Hello(VERSION, "token", self.pod)))
        if self.pod:
            self.report()

    def report(self, **changes):
        self.state.update(changes)
        self.transport.write(json.dumps({"AgentState": self.state}).encode() + b"\n")

    def send_summary(self, now):
        """Of eight ranks that train, as often as a real agent would."""
        if (assignment := self.state["assignment"]) and self.state["phase"] == Phase.RUNNING and now >= self.summary_at:
            self.summary_at = now + seconds_between_summaries(assignment["world_size"])
            ranks = [{**_RANK, "rank": assignment["first_rank"] + local} for local in range(8)]
            self.transport.write(
                json.dumps({"Summary": {"round": assignment["round"], "ranks": ranks}}).encode() + b"\n"
            )

    def data_received(self, data):
        *lines, self.buffer = (self.buffer + data).split(b"\n")
        for orders in (json.loads(line)["Orders"] for line in lines if line.startswith(b'{"Orders')):
            if orders["assignment"] and orders["assignment"] != self.state["assignment"]:
                self.report(phase=Phase.RUNNING, assignment=orders["assignment"])
                self.on_assignment(orders["assignment"])
            elif orders["ended"] > self.state["ended"]:
                self.report(phase=Phase.WAITING, ended=orders["ended"])


async def measure(process, port, size):
    loop, assignments, agents = asyncio.get_running_loop(), asyncio.Queue(), {}
    pods = [f"large-worker-{number}" for number in range(size + ROUNDS)]
    for pod in ["", *pods]:
        _, agents[pod] = await loop.create_connection(
            lambda pod=pod: Agent(pod, assignments.put_nowait), "127.0.0.1", port
        )

    async def beat():
        while True:
            everybody = list(agents.values())
            for tenth in range(10):
                for agent in everybody[tenth::10]:
                    agent.transport.write(wire.encode(Beat()))
                    agent.send_summary(time.monotonic())
                await asyncio.sleep(0.1)

    beating, times = asyncio.create_task(beat()), []
    for _ in range(ROUNDS + 1):
        intent = wire.encode(Intent({pod: PodInfo(Standing.STARTING) for pod in pods}, len(pods), len(pods)))
        began = time.monotonic()
        agents[""].transport.write(intent)
        ranks = [(await assignments.get())["first_rank"] for _ in pods]
        times.append(time.monotonic() - began)
        assert sorted(ranks) == list(range(0, 8 * len(pods), 8))
        pods.pop()
        await asyncio.sleep(1)

    def cpu():
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9

    before = cpu()
    await asyncio.sleep(REST_SECONDS)
    share = (cpu() - before) / REST_SECONDS
    beating.cancel()
    for agent in agents.values():
        agent.transport.close()
    return times[1:], share


def run(cluster, sizes):
    rows = []
    for size in sizes:
        with running_coordinator() as (process, port):
            times, share = asyncio.run(measure(process, port, size))
            memory = mebibytes(Path(f"/proc/{process.pid}/status").read_text())
        median = statistics.median(times)
        rows.append(
            [
                size,
                f"{median:.3f} s ({max(times):.3f})",
                f"{median / size * 1e3:.2f} ms",
                f"{share:.0%}",
                f"{memory:.0f} MiB",
            ]
        )
    table(["Members", "A round: median (worst)", "For each member", "Share of a core while they train", "Memory"], rows)
