"""The pauses of three unchanged scripts that restart in each round. `time-lost` measures an attached Trainer."""

import shutil
import statistics

from benchmarks.common import FORGIVING, running, spread, table
from benchmarks.pauses import cycle
from tests.support.cluster import ROOT
from tests.support.job import Job

EVENTS = ("Grow", "Shrink", "Kill")
DEFAULT, RESTART, LISTED = "Default (`Auto`)", "`Restart`", "`WarmRestart`, with `preload` by hand"
_DDP = ["/job/steps.py", "--model"]
_GPT = ["/examples/gpt/train.py", "--checkpoint=/job/saves/model.pt", "--steps=1000000"]
_TRAINER = ["/job/plain_trainer.py", "/job/model", "/job/saves"]
_PRELOAD = ["transformers.trainer", "transformers.models.bert.modeling_bert"]
# The script and its fork server share a command line, which unlike the agent's has -u. The server is the older.
_MEMORY = """
for p in $(echo $pids | xargs -n1 | sort -n); do
  grep -qzxe -u /proc/$p/cmdline && grep -E '^(Rss|Private_Dirty|Anonymous):' /proc/$p/smaps_rollup | xargs
done; true
"""


def _job(cluster, script, resize):
    container = {"command": ["torchrun", *["/job/timed.py"] * (script is not _DDP), *script]}  # that one logs its steps
    resize = {**resize, "attach": {"enabled": False}}
    settings = {"minReplicas": 2, "checkpointDir": "/job/saves", "failurePolicy": FORGIVING, "resize": resize}
    job = Job(cluster, "defaults", container=container, **settings)
    shutil.copy(ROOT / "benchmarks/scripts/plain_trainer.py", job.folder)
    if script is _TRAINER:
        shutil.copytree(cluster.state / "envs/model", job.folder / "model")
    return job


def _server_memory(job):
    """In MiB: all that is resident, the part that is not files, and what no other process shares."""
    words = job.cluster.on_node(job.pods()[job.trains(2)[0]], _MEMORY).splitlines()[0].split()
    sizes = {name: int(number) / 1024 for name, number in zip(words[::3], words[1::3], strict=True)}
    return [f"{sizes[name]:.0f} MiB" for name in ("Rss:", "Anonymous:", "Private_Dirty:")]


def _compare(cluster, title, script, systems, repeats):
    gaps, memory = {}, []
    for name, resize in systems.items():
        with running(_job(cluster, script, resize)) as job:
            job.trains(2, steps=22, seconds=400)
            cycles = [cycle(job, steps=4) for _ in range(repeats)]
            gaps[name] = {event: [each[event] for each in cycles] for event in EVENTS}
            if name == DEFAULT:
                memory = _server_memory(job)
                print(f"{title}: rounds began by {[entry.get('strategy') for entry in job.status['history']]}\n")
        shutil.rmtree(job.folder)

    def ratio(theirs, event):
        return f"{statistics.median(gaps[theirs][event]) / statistics.median(gaps[DEFAULT][event]):.2f}x"

    rows = [[name, *(spread(of_system[event]) for event in EVENTS)] for name, of_system in gaps.items()]
    rows += [[f"{name} over the default", *(ratio(name, e) for e in EVENTS)] for name in gaps if name != DEFAULT]
    table([f"{title}: median (worst)", *EVENTS], rows)
    return [title, *memory]


def run(cluster, repeats, chosen=("ddp", "gpt", "trainer")):
    systems, memory = {DEFAULT: {}, RESTART: {"strategy": "Restart"}}, []
    if "ddp" in chosen:
        memory.append(_compare(cluster, "The plain DDP script", _DDP, systems, repeats))
    if "gpt" in chosen:
        memory.append(_compare(cluster, "GPT with plain DDP", _GPT, systems, repeats))
    if "trainer" in chosen:
        systems[LISTED] = {"strategy": "WarmRestart", "preload": _PRELOAD}
        memory.append(_compare(cluster, "Hugging Face's Trainer", _TRAINER, systems, repeats))
    table(["The fork server", "Resident", "Of that, not files", "Of that, shared with no process"], memory)
