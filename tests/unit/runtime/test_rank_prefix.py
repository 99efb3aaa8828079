"""The agent's `[rankN] `, by which `logs` tells the ranks of one pod apart."""

import os
import re
import sys

import pytest

from elasticjob.agent.process import Process
from tests.support.waiting import wait_for


def start(script, rank=0, stdout=None, stderr=None, shell=("sh", "-c"), **env):
    env = {**os.environ, "RANK": str(rank), "LOCAL_WORLD_SIZE": "2", **env}
    return Process([*shell, script], env, stdout, stderr, None, lambda: None)


def finish(*processes):
    for process in processes:
        process.child.wait()
        process.clean_up()


def test_lines_written_in_pieces_stay_whole_and_none_is_lost(capfd):
    script = "import os\nfor n in range(3000): print(os.environ['RANK'], n)"
    finish(*[start(script, rank, shell=(sys.executable, "-uS", "-c")) for rank in (4, 5)])
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 6000
    for rank in (4, 5):
        assert [line for line in lines if line[5] == str(rank)] == [f"[rank{rank}] {rank} {n}" for n in range(3000)]


def test_an_unfinished_line_shows_at_once_and_the_rank_is_the_current_one(capfd, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    process = start(rf"printf '1%%\r2%%'; cat {go}; printf 'done\r\nlast'", MASTER_PORT="0")
    assert wait_for(lambda: capfd.readouterr().out, seconds=5) == "[rank?] 1%\r[rank?] 2%"
    finish(start("echo other", rank=1))
    process.enter(3, 7)
    go.write_text("")
    finish(process)
    assert capfd.readouterr().out == "\n[rank1] other\n[rank7] done\r\n[rank7] last\n"


def test_the_failure_has_no_prefix(capfd):
    process = start("echo one >&2; echo two >&2; exit 3")
    finish(process)
    assert wait_for(lambda: process.failure(float("inf"))).message == "one\ntwo"
    assert capfd.readouterr().err == "[rank0] one\n[rank0] two\n"


@pytest.mark.parametrize("env", [{"LOCAL_WORLD_SIZE": "1"}, {"ELASTICJOB_RANK_PREFIX": "0"}])
def test_output_is_otherwise_untouched(capfd, env):
    finish(start(r"printf 'a\rb\nc'; printf 'd\ne' >&2", **env))
    assert capfd.readouterr() == ("a\rb\nc", "d\ne")


@pytest.mark.parametrize(("taken", "kept", "shown"), [("stdout", "out", "err"), ("stderr", "err", "out")])
def test_a_stream_that_torchrun_took_is_untouched(capfd, tmp_path, taken, kept, shown):
    with (tmp_path / "log").open("w") as file:
        finish(start("echo out; echo err >&2", **{taken: file}))
    assert (tmp_path / "log").read_text() == f"{kept}\n"
    assert re.fullmatch(rf"\[rank0\] {shown}\n", "".join(capfd.readouterr()))
