"""The probe changes nothing that a script can notice, and says what it cannot see."""

import sys

from tests.support.cluster import run

START = """
import os, socket, sys
from elasticjob.boot import startup
from elasticjob.hooks.imports import after_import
from elasticjob.protocol import channel
agent, ours = socket.socketpair()
os.environ[channel.PROBE_VARIABLE] = channel.describe(ours.fileno())
"""
SAVE_IN_A_POOL = """
import concurrent.futures, torch
with concurrent.futures.ProcessPoolExecutor(1) as pool:
    pool.submit(torch.save, [7], sys.argv[1]).result()
print(hasattr(torch.save, "__wrapped__"), torch.load(sys.argv[1]))
"""


def watched(script, *arguments, before=""):
    return run(sys.executable, "-c", f"{START}\n{before}\nstartup.install('')\n{script}", *arguments)


def test_a_script_can_pass_torch_save_to_a_process_pool(tmp_path):
    assert watched(SAVE_IN_A_POOL, tmp_path / "saved").stdout == "True [7]\n"
