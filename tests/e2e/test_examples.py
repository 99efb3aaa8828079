import re

import yaml

from tests.support.cluster import ROOT, run


def test_the_demo_tells_its_story(new_job):
    new_job("digits")  # for the clean-up
    output = run(ROOT / "examples/digits/demo.sh").stdout
    starts = [(int(world), int(step)) for world, step in re.findall(r"rank \d of (\d) starts after step (\d+)", output)]
    assert starts[0] == (2, 0)
    assert starts[-1][0] == 2
    assert 0 < starts[1][1] < starts[-1][1]
    assert float(re.search(r"unseen digits: (\S+)", output)[1]) > 0.88
    story = re.findall(r"^  (?:Normal|Warning) +(\w+)", output, re.MULTILINE)
    assert [reason for reason in story if reason != "PodJoined"] == [
        *("Starting", "Started", "Scaling", "ScaledUp", "Disrupted", "PodLost", "Scaling", "ScaledDown", "Succeeded")
    ]


def test_the_closed_rendezvous_example(new_job):
    job = new_job("closed")
    job.manifest = yaml.safe_load((ROOT / "examples/closed-rendezvous/job.yaml").read_text())
    job.apply().reaches("Succeeded")
    assert job.event("RendezvousClosed")["message"].startswith(
        "closed-worker-0 closed the rendezvous when it timed out"
    )
