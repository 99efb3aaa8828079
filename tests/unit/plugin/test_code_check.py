"""What `run` finds in the code before it submits."""

import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from kubectl_elasticjob.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def complaint(files, *flags):
    """The first file is the script."""
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    arguments = ["run", next(iter(files)), "--image=my/image", "--claim=c", "--dry-run", *flags]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (result.exit_code, bool(result.stdout)) == ((1, False) if result.stderr else (0, True))
    return result.stderr


@pytest.mark.parametrize(
    ("source", "place"),
    [("a = 1\r\nif a\r\n  pass", "2:5"), ("\nreturn", "2:1"), (" a", "1:1"), (b"a = '\xe9'", "1:"), (b"\0", "")],
)
def test_a_syntax_error_is_placed(source, place):
    assert complaint({"train.py": source}).startswith(f"error: train.py:{place}")
    assert complaint({"train.py": source}, "--skip-checks") == ""


@pytest.mark.parametrize("source", [b"\xef\xbb\xbfa = 1\r\n", b"# coding: latin-1\na = '\xe9'", b"a = '\\d'"])
def test_what_python_accepts_passes(source):
    assert complaint({"train.py": source}) == ""


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        ("My Fit.ipynb", ["--skip-checks"], "jupyter nbconvert --to script 'My Fit.ipynb'"),
        ("fit.py", [], "holds a notebook"),
        ("fit.yaml", [], "is not a Python script"),
    ],
)
def test_data_is_not_run_as_a_script(script, flags, said):
    assert said in complaint({script: '{"cells": []}'}, *flags)


def test_an_empty_script_is_refused():
    assert "holds no code" in complaint({"train.py": "# to do\n"})


def test_only_modules_that_are_imported_are_compiled():
    files = {"train.py": "import lib.a", "lib/a.py": "from . import b", "lib/b.py": "import lib.a", "lib/old.py": "("}
    assert complaint(files, "--file=lib") == ""
    assert complaint({**files, "lib/b.py": "\nf(]"}, "--file=lib").startswith("error: lib/b.py:2:3: SyntaxError")


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("import os, model", "model.py"),
        ("def main():\n  from model import Net", "model.py"),
        ("if __name__ == '__main__':\n  import model", "model.py"),
        ("try:\n  import model\nexcept KeyError:\n  pass", "model.py"),
        ("if TYPE_CHECKING:\n  pass\nelse:\n  import model", "model.py"),
        ("import package.part", "package"),
        ("from plain import part", "plain/part.py"),
        ("import sent", "model.py"),
    ],
)
def test_a_sibling_that_is_not_sent_is_named_with_the_fix(source, missing):
    siblings = dict.fromkeys(["model.py", "package/__init__.py", "package/part.py", "plain/part.py"], "")
    files = {"train.py": source, "sent.py": "import model", **siblings}
    assert f"add --file {missing}," in complaint(files, "--file=sent.py")
    assert complaint(files, "--file=sent.py", f"--file={missing}") == ""


@pytest.mark.parametrize(
    "source",
    [
        "try:\n  import model\nexcept (OSError, ImportError):\n  model = None",
        "try:\n  import model\nexcept:\n  pass",
        "try:\n  import needs_model\nexcept ModuleNotFoundError:\n  pass",
        "with contextlib.suppress(ImportError):\n  import model",
        "if typing.TYPE_CHECKING:\n  import model",
        "import self_test",
        "import wandb, torch.nn",
        "import package.part",
    ],
)
def test_an_import_that_can_do_without_it_passes(source):
    sent = {"needs_model.py": "import model", "self_test.py": "if __name__ == '__main__':\n  import model"}
    sent["package/part.py"] = ""
    unsent = dict.fromkeys(["model.py", "wandb/run/code.py", "package/__init__.py"], "")
    assert complaint({"train.py": source, **sent, **unsent}, *(f"--file={name}" for name in sent)) == ""


def test_a_module_that_git_ignores_is_found_from_the_root_of_the_project():
    subprocess.run(["git", "init", "-q"], check=True)
    files = {"tools/fit.py": "import near", "tools/near.py": "\nimport local", "local.py": "", ".gitignore": "local.py"}
    assert "tools/near.py:2: imports local.py, which is not sent (git ignores it" in complaint(files, "--project=.")
    assert complaint(files, "--project=.", "--file=local.py") == ""
