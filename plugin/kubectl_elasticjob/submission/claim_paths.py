"""Finds a job's checkpoint folder on its claim, wherever the job mounts that."""

import posixpath
from pathlib import PurePosixPath

from elasticjob.protocol.settings import variable
from elasticjob_api import Object


def folder_of_job(job: Object, claim: str) -> PurePosixPath | None:
    return _on_claim(job["spec"].get("checkpointDir"), job["spec"]["template"].get("spec", {}), claim)


def folder_of_pod(pod: Object, claim: str) -> PurePosixPath | None:
    entries = (entry for container in pod["spec"]["containers"] for entry in container.get("env", []))
    folder = next((entry.get("value", "") for entry in entries if entry["name"] == variable("checkpoint_dir")), "")
    return _on_claim(folder.replace("$$", "$"), pod["spec"], claim)


def _on_claim(folder: str | None, pod: Object, claim: str) -> PurePosixPath | None:
    """The path from the claim's top. None if the folder is somewhere else."""
    path = PurePosixPath(posixpath.normpath(folder or "."))
    mounts = [mount for container in pod.get("containers", []) for mount in container.get("volumeMounts", [])]
    if not (mounts := [mount for mount in mounts if path.is_relative_to(str(mount.get("mountPath")))]):
        return None
    mount = max(mounts, key=lambda each: len(each["mountPath"]))
    for volume in pod.get("volumes", []):
        match volume:
            case {"name": name, "persistentVolumeClaim": {"claimName": found}}:
                if (name, found) == (mount.get("name"), claim):
                    return str(mount.get("subPath", "")) / path.relative_to(mount["mountPath"])
    return None
