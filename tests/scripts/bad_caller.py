"""Usage: bad_caller.py HOST POD. Calls a test job's coordinator wrongly, and prints the answers."""

import contextlib
import json
import os
import socket
import sys

host, pod = sys.argv[1:]


def answer(data):
    with socket.create_connection((host, 29401), 10) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        return json.loads(connection.makefile().readline())["Refusal"]["reason"]
    return "cut"


def hello(**fields):
    return json.dumps({"Hello": {"version": 1, "token": os.environ["ELASTICJOB_TOKEN"], **fields}}).encode() + b"\n"


calls = {
    "as a worker, with its own job's token": hello(pod=pod),
    "as the operator": hello(),
    "with another version": hello(pod=pod, version=99),
    "garbage": b"\xff\xfe\x00GET /\n",
    "a flood": b"x" * 100_000_000,
    "a stall": b'{"Hello":',
}
print(json.dumps({name: answer(data) for name, data in calls.items()}))
