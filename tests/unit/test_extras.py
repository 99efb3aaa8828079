"""The plugin installs without the operator's libraries."""

import subprocess
import sys

# None in sys.modules makes an import fail, as if the package were not installed.
WITHOUT_THE_EXTRA = "import sys; sys.modules |= dict.fromkeys(['kopf', 'prometheus_client', 'pythonjsonlogger'])\n"
IMPORT_THE_PLUGIN = """
import importlib, pkgutil, kubectl_elasticjob
for module in pkgutil.walk_packages(kubectl_elasticjob.__path__, "kubectl_elasticjob."):
    if ".in_pod." not in module.name:
        print(importlib.import_module(module.name).__name__)
"""


def run(code):
    return subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA + code], capture_output=True, text=True)


def test_the_plugin_needs_none_of_them():
    done = run(IMPORT_THE_PLUGIN)
    assert (done.returncode, done.stderr) == (0, "")
    assert "kubectl_elasticjob.commands.watch" in done.stdout.split()


def test_the_operator_names_its_extra():
    done = run("import elasticjob_operator; elasticjob_operator.main()")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "elasticjob[operator]" in done.stderr
