"""torchrun, in a process that was forked after torch had been imported. That import is most of a short test's time.

The Pythons that it starts can be such forks too. They run their script with runpy, and they find torch loaded even in
a cold start. So the tests of how processes start do without that.
"""

import ctypes
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

from torch.distributed.run import main

from elasticjob.agent.warm import client
from elasticjob.boot import startup
from elasticjob.fork_server import server
from elasticjob.protocol import channel, fork_messages

MARK_DESCRIPTOR = 255  # leads to the pod's log in all that is forked from here, so that the test can find it
CHANNELS = (channel.PROBE_VARIABLE, channel.TRAINER_VARIABLE, channel.FORK_SERVER_VARIABLE)


class Python(client.ForkedProcess):
    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve_pythons(link):
    server.serve(link.detach())  # which returns in each fork
    sys.argv = json.loads(sys.argv[1])
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    startup._start_training_process(channel.claim(channel.FORK_SERVER_VARIABLE))
    runpy.run_path(sys.argv[0], run_name="__main__")


def take_pythons_from(link):
    def start(args, env=None, stdout=None, stderr=None, **options):
        if not (env and args[1:2] in (["-u"], ("-u",)) and args[2].endswith(".py")):
            return real_start(args, env=env, stdout=stdout, stderr=stderr, **options)
        streams = [given.fileno() if hasattr(given, "fileno") else given or 1 for given in (stdout, stderr)]
        channels = {name: int(env[name].partition(":")[0]) for name in CHANNELS if name in env}
        command = ["python", json.dumps(args[2:])]
        fork_messages.send(
            link, [*streams, *channels.values()], command=command, added=0, env=env, channels=list(channels)
        )
        return Python(fork_messages.receive(link)[0]["pid"])

    real_start, subprocess.Popen = subprocess.Popen, start
    ctypes.CDLL(None).prctl(client._PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


if __name__ == "__main__":
    folder, forks_pythons, argv = json.loads(sys.argv[1])
    os.chdir(folder)
    os.dup2(1, MARK_DESCRIPTOR, inheritable=False)
    ours, theirs = socket.socketpair()
    if forks_pythons and os.fork() == 0:
        ours.close()
        serve_pythons(theirs)
    else:
        theirs.close()
        if forks_pythons:
            take_pythons_from(ours)
        sys.argv = argv
        main()
