import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from elasticjob import __version__
from elasticjob_api.spec import Spec
from kubectl_elasticjob.cli import main

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "../shared/manifests"
JOB = """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: demo
spec:
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
          - name: pytorch
            image: example/train
            command: [torchrun, train.py]
"""
OTHER = "apiVersion: v1\nkind: ConfigMap\n"


def run(content):
    return CliRunner().invoke(main, ["convert", "-"], input=content)


def passed_through(fields):
    result = run(f"{JOB}---\n{OTHER}{fields}")
    assert result.exit_code == 0, result.stderr
    return result.stdout.partition(OTHER)[2]


def test_version_and_usage_name_the_plugin():
    assert CliRunner().invoke(main, ["--version"]).stdout == f"kubectl elasticjob, version {__version__}\n"
    assert "Usage: kubectl elasticjob convert [OPTIONS] FILE..." in CliRunner().invoke(main, ["convert"]).stderr


@pytest.mark.parametrize("name", ["pytorchjob", "torchelastic", "trainjob", "jobset", "indexed-job", "hyperpod"])
def test_the_examples_convert(name):
    launcher = "Operator" if name == "pytorchjob" else None
    path = ROOT / f"examples/moving-in/{name}.yaml"
    result = CliRunner().invoke(main, ["convert", str(path)])
    spec = yaml.safe_load(result.stdout)["spec"]
    assert (Spec.model_validate(spec).replicas, spec.get("launcher")) == (2, launcher)
    assert result.stderr.startswith(f"{path}:")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs other people's manifests in ../shared/manifests")
def test_other_peoples_manifests_keep_their_counts():
    samples = list(csv.DictReader((SAMPLES / "SOURCES.tsv").read_text().splitlines(), delimiter="\t"))
    assert samples
    for sample in samples:
        *_, job = yaml.load_all(run((SAMPLES / sample["file"]).read_bytes()).stdout, yaml.CSafeLoader)
        spec = Spec.model_validate(job["spec"])
        counts = [str(count or "unset") for count in (spec.min_replicas, spec.max_replicas, spec.replicas)]
        assert counts == [sample["min"], sample["max"], sample["total replicas"]], sample["file"]


def test_convert_loads_no_heavy_library():
    code = "import sys, kubectl_elasticjob.cli, kubectl_elasticjob.converting; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"kubernetes", "kopf", "pydantic", "rich", "torch"} & set(loaded)


SAVED_FORMS = {
    "crlf": JOB.replace("\n", "\r\n"),
    "bom": JOB.encode("utf-8-sig"),
    "utf-16": JOB.encode("utf-16"),
    "empty documents": f"---\n# nothing\n---\n{JOB}---\n...\n",
    "json": json.dumps(yaml.safe_load(JOB), indent="\t"),
    "list": json.dumps({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(JOB)]}),
    "quoted": JOB.replace("replicas: 2", 'replicas: "2"'),
    "anchor used twice": "status: [&n 1, &n 2]\n" + JOB.replace("replicas: 2", "replicas: *n"),
    "merge of two": JOB.replace("replicas: 2", "<<: [{replicas: 2}, {replicas: 1}]"),
    "merge": "status: &few {replicas: 1}\n" + JOB.replace("replicas: 2", "<<: *few\n      replicas: 2"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_convert_like_the_clean_one(form):
    clean = run(JOB).stdout
    assert yaml.safe_load(clean)["spec"]["replicas"] == 2
    assert run(SAVED_FORMS[form]).stdout == clean


def test_numbers_and_text_keep_their_meaning_for_kubectl():
    numbers = "a: 0644\nb: 1e3\nc: 1.10\nd: 0o17\n"
    assert passed_through(numbers) == numbers
    texts = "".join(f"- '{word}'\n" for word in ("0644", "1e3", "089", "y", "N", "on", "=", "1:30", "~", "", "<<"))
    assert passed_through(f"data:\n{texts}") == f"data:\n{texts}"
    unquoted = "a: 2024-01-01T00:00:00Z\nb: =\nc: 1:30\nd: y\non: !!str 5\n"
    assert passed_through(unquoted) == "a: '2024-01-01T00:00:00Z'\nb: '='\nc: '1:30'\nd: true\n'true': '5'\n"
    assert passed_through("script: |\n  größe\n  ---\n") == "script: |\n  größe\n  ---\n"


def test_a_number_in_a_command_keeps_its_spelling():
    job = yaml.safe_load(run(JOB + "            args: [1e-3, 010, 1.10]\n").stdout)
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == ["1e-3", "010", "1.10"]


def test_control_codes_do_not_reach_the_terminal():
    value = r'"\e[2J\u202e\n"'
    output = passed_through(f"a: {value}\n")
    assert output.isascii() and "\x1b" not in output
    assert yaml.safe_load(output) == {"a": "\x1b[2J\u202e\n"}
    assert r"<stdin>:15:1: ['\x1b[2J\u202e\n']: dropped: not a known field" in run(f"{JOB}{value}: 1\n").stderr


def bomb(seed, levels):
    return f"a0: &a0 {seed}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(levels))


REFUSALS = {
    "empty": ("", "1:1: error: the file holds no PyTorchJob"),
    "no job": (f"# note\n{OTHER}", "2:1: error: the file holds no PyTorchJob"),
    "not an object": (f"{JOB}---\nhello\n", "16:1: error: this is not a Kubernetes object"),
    "no kind": (JOB.replace("kind:", "Kind:"), "1:1: error: this is not a Kubernetes object: it has no kind"),
    "old version": (JOB.replace("/v1", "/v1beta2"), "1:1: error: apiVersion: is 'kubeflow.org/v1beta2', but only"),
    "mistyped kind": (f"{JOB}---\n{JOB.replace('PyTorch', 'Pytorch')}", "17:1: error: kind: is 'PytorchJob', but only"),
    "broken": (JOB.replace("  name: demo", "\tname: demo"), r"4:1: error: broken YAML at '\tname: demo'"),
    "latin-1": (f"{JOB}# größe\n".encode("latin-1"), "15:6: error: not readable as text"),
    "second job": (
        f"{JOB}---\n{JOB.replace('example/train', '<image>')}",
        "28:13: error: spec.pytorchReplicaSpecs.Worker.template.spec.containers[0].image: '<image>' holds a placeh",
    ),
    "helm": (JOB.replace("2", "{{ .Values.pods }}"), "8:18: error: this looks like a {{ placeholder }}"),
    "duplicate": (f"{JOB}kind: Job\n", "15:1: error: the key 'kind' repeats the one at 2:1"),
    "late merge": ("a: 1\n<<: {a: 2}\n", "2:1: error: tools disagree on whether this replaces 'a'"),
    "merge of text": ("<<: a\n", "1:5: error: broken YAML at '<<: a': expected a mapping"),
    "tag": ("a: !secret b\n", "1:4: error: the tag '!secret' is not supported"),
    "no anchor": ("a: &a 1\n---\nb: *a\n", "3:4: error: the alias 'a' has no anchor"),
    "recursive": ("a: &a [*a]\n", "1:8: error: the alias 'a' is inside its own anchor"),
    "deep": ("[" * 500, "1:102: error: nested deeper than the limit of 100"),
    "deep by alias": (f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a", "2:64: error: nested deeper"),
    "many values": (bomb("x", 30), "7:22: error: with its aliases expanded, the file is larger than the limit"),
    "much text": (bomb("x" * 20_000, 3), "4:26: error: with its aliases expanded, the file is larger than the limit"),
    "large": ("#" * (10 * 2**20 + 1), "1:1: error: the file is larger than the limit of 10 MiB"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_gets_one_line_with_its_place_and_no_output(case):
    content, message = REFUSALS[case]
    result = run(content)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith(f"<stdin>:{message}")
