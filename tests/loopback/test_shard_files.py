"""A sharded save, between real ranks."""

import sys

from tests.support.cluster import ROOT, run


def test_ranks_write_torchs_format_and_unpickle_nothing_from_each_other(tmp_path):
    run("env", "GLOO_SOCKET_IFNAME=lo", sys.executable, ROOT / "tests/scripts/saving_shards.py", tmp_path)
