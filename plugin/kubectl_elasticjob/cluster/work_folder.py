"""A job's folder on its claim. The other end is in_pod/work_folder.py."""

import contextlib
import json

from elasticjob_api import Object
from kubectl_elasticjob import in_pod
from kubectl_elasticjob.cluster.api import Api
from kubectl_elasticjob.cluster.execution import Execution
from kubectl_elasticjob.errors import PluginError
from kubectl_elasticjob.submission.earlier_work import Command, Found
from kubectl_elasticjob.submission.manifest import CLAIM_PATH
from kubectl_elasticjob.submission.upload_pod import CONTAINER


class WorkFolder:
    def __init__(self, api: Api, pod: str, path: str) -> None:
        self._api, self._pod, self._path = api, pod, path

    def look(self) -> Found:
        return Found(**self._ask(f"look into {self._path}"))

    def set_aside(self) -> str:
        """Returns where the work is now."""
        return str(self._ask(f"set {self._path} aside", set_aside=True)["place"])

    def record(self, command: Command) -> None:
        if self._path != CLAIM_PATH:  # nothing is beside the claim's top
            self._ask(f"write beside {self._path}", command=command)

    def _ask(self, task: str, **order: object) -> Object:
        with contextlib.closing(Execution(self._api, self._pod, CONTAINER, in_pod.command("work_folder"))) as program:
            program.write(json.dumps({"folder": self._path, **order}).encode() + b"\n")
            try:
                answer: Object = json.loads(program.read_line())
            except ValueError:
                raise PluginError(f"the answer of pod {self._pod} is damaged") from None
        if "error" in answer:
            raise PluginError(f"cannot {task}: {answer['error']}")
        return answer
