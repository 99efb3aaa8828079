"""Launcher flags that would send a pod to another rendezvous than the job's."""

import re

from elasticjob_operator.api.template import Container
from elasticjob_operator.policy import lifecycle
from elasticjob_operator.policy.diagnosis import LAUNCHER_FLAG
from elasticjob_operator.policy.draft import Draft

_LAUNCHER = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_SCRIPT = re.compile(r"\.(py|sh)\b|\s(-m|--module|--no[-_]python)\s+[^-\s]")
_FLAG = re.compile(r"(?<!\S)--(standalone|nnodes|rdzv[-_](endpoint|backend|id))(?=[=\s]|$)")
_HOOK_BREAKER = re.compile(r"PYTHONPATH=(?!\S*\$\{?PYTHONPATH)|unset PYTHONPATH|\benv -i\b|python[\d.]* -[IE]\b")


def _words(container: Container) -> str:
    return " ".join([*(container.command or []), *(container.args or [])])


def rendezvous_flags(container: Container) -> list[str]:
    """Those between the launcher and the script. An image's ENTRYPOINT may be the launcher."""
    words = _words(container)
    launcher = _LAUNCHER.search(words)
    if container.command and not launcher:
        return []
    own_arguments = _SCRIPT.split(words[launcher.end() if launcher else 0 :], maxsplit=1)[0]
    return [flag[0] for flag in _FLAG.finditer(own_arguments)]


def hook_can_load(container: Container) -> bool:
    return bool(container.command) and not _HOOK_BREAKER.search(_words(container))


def check(draft: Draft) -> None:
    """Before the first pod is made."""
    trainer = draft.spec.template.trainer
    if draft.ledger.replicas or not (flags := ", ".join(rendezvous_flags(trainer))):
        return
    if hook_can_load(trainer):
        draft.tell("FlagsIgnored", f"The job's spec takes the place of the command's {flags}")
        return
    why = "its command drops our PYTHONPATH" if trainer.command else "the container has no command for us to wrap"
    message = f"{flags} would keep each pod out of the job's rendezvous, and cannot be overridden because {why}"
    lifecycle.fail(draft, LAUNCHER_FLAG.reason, f"{message}. {LAUNCHER_FLAG.advice}")
