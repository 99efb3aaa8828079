"""A pod of somebody else in the test cluster, which calls a test job's pods."""

import contextlib

from tests.support.cluster import WORKER_IMAGE

_CALL = """
import socket, sys
try:
    connection = socket.create_connection((sys.argv[1], int(sys.argv[2])), 1)
except OSError:
    print("blocked")
    sys.exit()
try:
    connection.sendall(sys.argv[3].encode())
    print(connection.recv(1000).decode() or "closed")
except TimeoutError:
    print("open")
except ConnectionError:
    print("closed")
"""


@contextlib.contextmanager
def stranger(cluster):
    """Yields its function to call a port. That returns the answer, or else blocked, closed or open."""

    def call(address, port, text=""):
        return cluster.kubectl("exec", "stranger", "--", "python", "-Sc", _CALL, address, port, text).stdout.strip()

    container = {"name": "stranger", "image": WORKER_IMAGE, "command": ["sleep", "600"]}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stranger"}, "spec": spec})
    try:
        cluster.kubectl("wait", "--for=condition=Ready", "pod/stranger")
        yield call
    finally:
        cluster.kubectl("delete", "pod/stranger")
