"""The resource as a whole."""

from datetime import datetime

from pydantic import Field

from elasticjob_api import names
from elasticjob_api.base import Model
from elasticjob_api.spec import Spec
from elasticjob_api.status import Status


class Metadata(Model):
    name: str
    namespace: str
    uid: str
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    generation: int = 1
    resource_version: str = "0"
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Job(Model):
    metadata: Metadata
    spec: Spec
    status: Status = Field(default_factory=Status)

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def queue(self) -> str:
        """The Kueue queue of all of its workers. Empty if they differ, or if a template has a pod group of its own."""
        labels = [role.template.labels for role in self.spec.roles.values()]
        queues = {each.get(names.QUEUE_LABEL, self.metadata.labels.get(names.QUEUE_LABEL, "")) for each in labels}
        return "" if len(queues) > 1 or any(names.QUEUE_GROUP_LABEL in each for each in labels) else queues.pop()

    def queue_group(self, number: int) -> str:
        return f"{self.name}-{self.metadata.uid[:6]}-{number}"

    @property
    def host(self) -> str:
        return names.host(self.name, self.metadata.namespace)

    @property
    def runtime_name(self) -> str:
        return names.runtime(self.name, self.metadata.uid)
