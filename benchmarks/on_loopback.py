"""Jobs whose pods are plain processes on loopback: ours with its real coordinator and agents, and torchft's."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil

from elasticjob.protocol.messages import Intent, PodInfo, Standing
from elasticjob.protocol.settings import ATTACH_BY_DEFAULT, CONTROL_PORT, variable
from tests.support.cluster import ROOT
from tests.support.job import Script
from tests.support.loopback import Caller, free_port, running_coordinator

_ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Processes(Script):
    def __init__(self, cluster, name, replicas):
        super().__init__(cluster.checkpoints, name)
        shutil.copytree(ROOT / "benchmarks/scripts", self.folder, dirs_exist_ok=True)
        self.cluster, self._replicas = cluster, replicas
        self._names = (f"{name}-{number}" for number in itertools.count())
        self._wanted, self._started = [], {}
        self._cleanup = contextlib.ExitStack()

    def _run(self, name, command, env):
        with (self.folder / f"{name}.txt").open("w") as output:
            env = {**os.environ, **_ENV, "POD": name, **env}
            self._started[name] = subprocess.Popen(command, env=env, cwd=self.folder, stdout=output, stderr=output)

    def _changed(self):
        pass

    def scale(self, replicas):
        self._replicas = replicas
        while len(self._wanted) < replicas:
            self._wanted.append(next(self._names))
            self._start(self._wanted[-1])
        while len(self._wanted) > replicas:
            self._started[self._wanted.pop()].terminate()
        self._changed()

    def signal(self, name, kind):
        if self._started[name].poll() is None:
            parent = psutil.Process(self._started[name].pid)
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.Signals[f"SIG{kind}"])

    def kill(self, name):
        """The others have to find out by themselves, and only then is it replaced."""
        self.signal(name, "KILL")
        self.trains(self._replicas - 1, steps=1)
        self._started.pop(name).wait()
        self._wanted.remove(name)
        self.scale(self._replicas)

    def remove(self):
        for name, process in self._started.items():
            self.signal(name, "KILL")
            process.wait()
        self._cleanup.close()
        shutil.rmtree(self.folder / "saves", ignore_errors=True)


class Ours(Processes):
    def __init__(self, cluster, name, strategy, script, replicas=2, minimum=2):
        super().__init__(cluster, name, replicas)
        self._strategy, self._script, self._minimum = strategy, script, minimum

    def apply(self):
        self._cleanup.enter_context(running_coordinator(port=CONTROL_PORT))
        self._operator = Caller(CONTROL_PORT)
        threading.Thread(target=self._operator.keep_alive, daemon=True).start()
        self.scale(self._replicas)

    def _start(self, name):
        settings = {"pod": name, "address": "127.0.0.1", "token": "token", "run_id": "loopback", "backend": "Managed"}
        settings |= {"coordinator_host": "127.0.0.1", "grace_seconds": "30", "strategy": self._strategy}
        settings |= {"checkpoint_dir": str(self.folder / "saves"), "attach": ATTACH_BY_DEFAULT}
        env = {variable(field): value for field, value in settings.items()}
        env["ELASTICJOB_TRAIN_ALONE"] = "1"  # or a group on loopback would be taken for a mistake
        self._run(name, ["torchrun", *self._script], {**env, "PYTHONPATH": str(ROOT / "runtime/elasticjob/boot")})

    def _changed(self):
        """What the operator would say."""
        running = [name for name, process in self._started.items() if process.poll() is None]
        pods = {name: PodInfo(Standing.STARTING if name in self._wanted else Standing.LEAVING) for name in running}
        self._operator.send(Intent(pods, self._replicas, self._minimum, settle_seconds=30, drain_seconds=60))


class Torchft(Processes):
    def __init__(self, cluster, name, heartbeat_seconds):
        super().__init__(cluster, name, 2)
        self._heartbeat_seconds, self._address = heartbeat_seconds, f"127.0.0.1:{free_port()}"

    def apply(self):
        timeout = f"--heartbeat_timeout_ms={round(1000 * self._heartbeat_seconds)}"
        self._run("lighthouse", ["torchft_lighthouse", f"--bind={self._address}", "--min_replicas=2", timeout], {})
        self.scale(self._replicas)

    def _start(self, name):
        # Its default of 60 s would be the length of every freeze. Its own example uses 5 s.
        env = {"TORCHFT_LIGHTHOUSE": f"http://{self._address}", "COLLECTIVE_SECONDS": "5"}
        self._run(name, [sys.executable, "with_torchft.py"], env)
