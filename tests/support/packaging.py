import sys
import sysconfig

from tests.support.cluster import run


def install_outside(source, folder):
    """Returns the folder of its programs. The cluster's network has no index, so it borrows our dependencies."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site_packages,) = folder.glob("lib/*/site-packages")
    # A folder that is added this way brings no .pth file of its own, and so not the checkout.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    run(folder / "bin/python", "-m", "pip", "install", *flags, source)
    return folder / "bin"
