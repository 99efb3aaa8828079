"""Which texts count as a Secret's value, and that none of them gets through in pieces."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticjob.agent.masking import MaskedStream, Masker
from elasticjob.protocol import masks
from elasticjob.protocol.messages import AgentState, Failure, Phase, Save
from elasticjob.protocol.text import last_lines
from elasticjob_operator.controller.runtime_files import runtime_files

TOKEN = "hf_Zq81mXw04kLp"


def environment(*mounts, **secrets):
    named = {f"ELASTICJOB_SECRET_0_{name}": value for name, value in secrets.items()}
    return {"ELASTICJOB_MASK": json.dumps(list(map(str, mounts))), "ELASTICJOB_POD": "my-experiment-worker-0", **named}


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("ANYTHING", "eight ch", "eight ch"),
        ("DB_PASSWORD", "hunter2", "hunter2"),
        ("HF_TOKEN", f"{TOKEN}\n", TOKEN),
        ("ODD", 'pa\\ss"wörd', r"pa\\ss\"w\u00f6rd"),
        ("ODD", "pa\\ss'word\"", r"pa\\ss\'word" + '"'),
        ("ODD", "pass/word+1", "pass%2Fword%2B1"),
        ("URL", "postgres://me:s3cr%40t@db/runs", "s3cr@t"),
        ("FILE", "[default]\naws_secret_access_key = wJalrXUtnFEMI\n", "wJalrXUtnFEMI"),
        ("FILE", r'{"private": "BEGIN\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\nEND"}', "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"),
    ],
)
def test_what_is_masked(name, value, printed):
    assert Masker(environment(**{name: value})).mask(f"a {printed} b".encode()) == f"a <secret {name}> b".encode()


def test_a_very_long_value_is_masked_in_pieces():
    value = "".join(map(str, range(700)))
    assert Masker(environment(A=value)).mask(value.encode()) == b"<secret A>" * 2


def test_harmless_settings_leave_a_log_readable():
    settings = {"DEBUG": "1", "USE_TOKEN": "true", "NCCL_DEBUG": "INFO", "MAX_TOKENS": "4096", "LR": "0.000125"}
    settings |= {"DTYPE": "bfloat16", "RUN": "my-experiment", "PROJECT": "elasticjob", "EMPTY": ""}
    line = " ".join(settings.values()).encode()
    assert Masker(environment(**settings)).mask(line) == line


@given(st.lists(st.sampled_from([TOKEN, "kLp-secret", "-secret", "hf_", "\n", "\r"]), max_size=6), st.integers(1, 20))
def test_a_stream_is_masked_however_it_is_cut(words, size):
    masker, data = Masker(environment(A=TOKEN, B="kLp-secret", KEY="secr")), "".join(words).encode()
    stream = MaskedStream(masker)
    shown = b"".join(stream.feed(data[start : start + size]) for start in range(0, len(data), size)) + stream.end()
    assert shown == masker.mask(data)
    assert TOKEN.encode() not in shown


def test_an_unfinished_line_is_held_only_where_a_secret_may_begin():
    assert MaskedStream(Masker(environment(A=TOKEN))).feed(b"42%|## hf_Z") == b"42%|## "


def test_a_mounted_secret_is_followed_through_an_update(tmp_path):
    (tmp_path / "old").write_text("first-value")
    masker = Masker(environment(tmp_path))
    assert masker.mask(b"first-value") == b"<secret old>"
    (tmp_path / "old").unlink()
    (tmp_path / "new").write_text("second-value")
    os.utime(tmp_path, (0, 0))
    assert masker.mask(b"first-value second-value") == b"<secret old> <secret new>"


def test_a_report_loses_its_secrets_and_keeps_its_meaning():
    shortened = last_lines(f"{'a' * 319}{TOKEN}{'b' * 900}{TOKEN}{'c' * 319}")
    assert TOKEN[:8] in shortened
    assert TOKEN[-8:] in shortened
    state = AgentState(
        "10.0.0.100", 1, Phase.FINISHED, failure=Failure(0, 1, shortened), last_save=Save(f"/{TOKEN}/7", 0)
    )
    masked = Masker(environment(A=TOKEN, HOST="10.0.0.100", WORD="Finished")).mask_message(state)
    assert masked.failure.message == f"{'a' * 319} [...] {'c' * 319}"
    assert (masked.address, masked.phase, masked.last_save.path) == ("10.0.0.100", Phase.FINISHED, "/<secret A>/7")
    assert masks.could_be(masked.last_save.path, state.last_save.path)
    assert not masks.could_be(masked.last_save.path, f"/{TOKEN}/8")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    for name, content in runtime_files().items():
        (folder / name).write_bytes(content)
    env = {**environment(A=TOKEN), "A": TOKEN, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return lambda *command: subprocess.Popen(["sh", folder / "launch.sh", *command], env=env, text=True, **pipes)


def test_a_masked_command_keeps_its_streams_its_signals_and_its_exit_code(launch):
    script = 'trap "printf hf_; exit 7" TERM; exec 3<&0; cat <&3 & echo $A >&2; echo "$A$LC_CTYPE"; wait'
    with launch("sh", "-c", script) as process:  # the cat outlives it, and keeps its output open
        assert process.stdout.readline() == "<secret A>\n"
        process.send_signal(signal.SIGTERM)
        assert (process.wait(10), process.stdout.read(), process.stderr.read()) == (7, "hf_", "<secret A>\n")


def test_a_masked_command_that_is_missing_is_named(launch):
    with launch("torchrum") as process:
        assert (process.wait(10), process.stderr.read()) == (127, "exec: torchrum: not found\n")
