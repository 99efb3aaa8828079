import ast
import re
import sys

import pytest

from elasticjob.protocol.reasons import Reason, Topic
from elasticjob_api import crd
from scripts.generate import ROOT, generated_files


@pytest.mark.parametrize("path", generated_files(), ids=lambda path: str(path.relative_to(ROOT)))
def test_generated_files_match_the_models(path):
    assert path.read_text() == generated_files()[path], "run make generate"


def fields(node, prefix):
    for name, field in node.get("items", node).get("properties", {}).items():
        yield f"{prefix}.{name}", field
        yield from fields(field, f"{prefix}.{name}")


@pytest.mark.parametrize("part", ["spec", "status"])
def test_every_field_has_a_description(part):
    assert not [name for name, field in fields(crd.schema()["properties"][part], part) if not field.get("description")]


def test_every_known_cause_has_advice_and_a_section():
    sections = re.findall(r"^### (\w+)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert sorted(sections) == sorted(Reason)
    faults = [reason for reason in Reason if reason.entry.topic in (Topic.FAULT, Topic.MANIFEST)]
    assert [reason for reason in faults if not reason.entry.advice] == ["ScriptError", "Killed"]
    assert not [reason for reason in faults if "{" in reason.entry.advice], "status shows this advice as it is"


def test_the_runtime_needs_only_python_3_9_and_torch():
    imported = set()
    for path in (ROOT / "runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {(getattr(node, "module", None) or alias.name).split(".")[0] for alias in node.names}
    assert imported - sys.stdlib_module_names == {"elasticjob", "torch", "typing_extensions"}  # torch needs it
