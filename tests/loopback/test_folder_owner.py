"""Two jobs that name one checkpointDir."""

import copy


def test_a_second_job_is_refused_and_a_later_one_says_whose_work_it_takes_up(new_job):
    first = new_job("first", replicas=1, checkpointDir="/job/saves").apply()
    first.trains(1)
    first.order(0, "(FOLDER / 'saves').mkdir(exist_ok=True); (FOLDER / 'saves/last.pt').touch()")

    def on_the_same_folder(name, claim):
        job = new_job(name)
        job.manifest["spec"] = copy.deepcopy(first.manifest["spec"])
        job.manifest["spec"]["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = claim
        return job.apply()

    # Under another claim's name, only the pods can tell that it is the same folder.
    for job in (on_the_same_folder("second", "checkpoints"), on_the_same_folder("hidden", "alias")):
        assert "first" in job.reaches("Failed", reason="FolderInUse")["message"]
    first.succeeds()
    assert {line["pod"] for line in first.lines("start")} == {"first-worker-0"}
    assert "earlierWork" not in first.status

    third = on_the_same_folder("third", "checkpoints")
    third.reaches("Succeeded")
    assert "held the work of job first when this job began" in third.status["brief"]
