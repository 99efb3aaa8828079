"""Keeps what is needed to explain a long pause, a hang or a wrong end."""

import contextlib
import json
import os
import shutil
import time

from tests.support.cluster import ROOT
from tests.support.local_cluster import LocalJob

FOLDER = ROOT / "build/soak"


def clock(seconds):
    """In UTC, as the Events are."""
    return time.strftime("%H:%M:%S", time.gmtime(seconds))


def _describe(entry):
    pause = f"paused {entry['pauseMilliseconds'] / 1000:.1f} s" if "pauseMilliseconds" in entry else "no step"
    parts = [entry["cause"], f"{entry['pods']} pods", entry.get("strategy", "no strategy"), pause]
    parts += [f"{entry['stepsRedone']} steps redone"] if entry.get("stepsRedone") else []
    parts += [f"fallback: {entry['fallback']}"] if entry.get("fallback") else []
    return f"round {entry['round']}: {', '.join(parts)}"


def ask_for_stacks(job):
    """Of the scripts that can give them, and that still run in one of the job's pods."""
    if not isinstance(job, LocalJob):
        return
    for line in job.lines("gives_stacks"):
        with contextlib.suppress(KeyError, ProcessLookupError):
            if line["pid"] in job.pids(line["pod"]):
                os.kill(line["pid"], line["signal"])
    time.sleep(1)  # a dump has no end marker


def _keep_logs(job, folder, since):
    if not isinstance(job, LocalJob):
        (folder / "pods.log").write_text(job.all_logs())
        return
    for log in job.cluster.folder.glob("*/log"):  # also those of the pods that are gone
        if log.stat().st_mtime >= since:
            shutil.copy(log, folder / f"{log.parent.name}.log")
    for stacks in job.folder.glob("*.stacks"):
        if stacks.stat().st_size:
            shutil.copy(stacks, folder)


def keep(job, headline, faults, since, after_round):
    """`faults` are times and kinds. Returns a summary of what has happened since that time and round."""
    folder = FOLDER / f"{job.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{headline.split()[0].lower()}"
    folder.mkdir(parents=True, exist_ok=True)
    status, events = job.status, job.events()
    lines = [f"{clock(at)} {kind}" for at, kind in faults if at >= since]
    lines += [
        f"{event['lastTimestamp'][11:19]} {event['reason']}: {event['message'][:200]}"
        for event in events
        if event["type"] == "Warning" and event["lastTimestamp"] >= time.strftime("%FT%T", time.gmtime(since))
    ][-20:]
    lines += [_describe(entry) for entry in status.get("history", []) if entry["round"] > after_round]
    summary = "\n    ".join([f"{job.name}: {headline}", *lines, f"load {os.getloadavg()[0]:.1f}; kept in {folder}"])
    (folder / "summary.txt").write_text(summary + "\n")
    (folder / "faults.txt").write_text("".join(f"{clock(at)} {kind}\n" for at, kind in faults))
    (folder / "status.json").write_text(json.dumps(status, indent=1))
    (folder / "events.json").write_text(json.dumps(events, indent=1))
    _keep_logs(job, folder, since)
    return summary
