"""What `make dist` builds, a git URL, and the workflow."""

from importlib.metadata import distributions

import pytest
import yaml

from elasticjob import __version__
from tests.support.cluster import ROOT, run
from tests.support.packaging import install_outside

SHOW_RUNTIME = """
import elasticjob
from elasticjob_operator.controller.runtime_files import runtime_files
print(elasticjob.__file__, *sorted(runtime_files()))
"""


def assert_works(programs):
    assert run(programs / "elasticjob-operator", "--version").stdout.split() == [__version__]
    converted = run(programs / "kubectl-elasticjob", "convert", ROOT / "examples/moving-in/pytorchjob.yaml").stdout
    assert yaml.safe_load(converted)["kind"] == "ElasticJob"
    package, *files = run(programs / "python", "-I", "-c", SHOW_RUNTIME).stdout.split()
    assert package.startswith(str(programs.parent))
    assert files == ["launch.sh", "runtime.zip", "scontrol"]


def test_the_wheel_works_outside_the_checkout(installed_wheel):
    assert_works(installed_wheel)


def test_only_the_wheels_extra_needs_kopf(installed_wheel):
    (wheel,) = distributions(name="elasticjob", path=list(map(str, installed_wheel.parent.glob("lib/*/site-packages"))))
    assert [need.partition("; ")[2] for need in wheel.requires if need.startswith("kopf")] == ['extra == "operator"']


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git clone")
def test_a_git_url_works_outside_the_checkout(cluster, tmp_path):
    assert_works(install_outside(f"git+{ROOT.as_uri()}", tmp_path))


def test_one_version_feeds_everything(dist, cluster):
    names = {f"elasticjob-{__version__}-py3-none-any.whl", f"elasticjob-{__version__}.tgz", "crd.yaml", "install.yaml"}
    assert {path.name for path in dist.iterdir()} == names
    assert f"registry.example/elasticjob:{__version__}" in (dist / "install.yaml").read_text()
    cluster.kubectl("apply", "--dry-run=server", "-f", dist / "crd.yaml", "-f", dist / "install.yaml")


def test_only_the_crds_own_file_deletes_it(dist, cluster):
    def deleted(name):
        return cluster.kubectl("delete", "--dry-run=server", "-oname", "-f", dist / name).stdout

    assert deleted("crd.yaml") == "customresourcedefinition.apiextensions.k8s.io/elasticjobs.elasticjob.dev\n"
    assert "deployment.apps/elasticjob-operator" in (others := deleted("install.yaml"))
    assert "customresourcedefinition" not in others


def test_the_workflow_is_well_formed(cluster):
    assert not run("actionlint", ROOT / ".github/workflows/test.yaml").stdout
