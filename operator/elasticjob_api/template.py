"""The pod template, as far as we read it. Spelling out all of it would make the CRD too large for `kubectl apply`."""

from typing import Annotated

from pydantic import ConfigDict, Field, WithJsonSchema

from elasticjob_api import Object, gpus
from elasticjob_api.base import Model, OpenModel, rule, validations
from elasticjob_api.names import CONTAINER_ANNOTATION

# The API server checks these types at `kubectl apply`. We do not, so that a job which was stored without them opens.
_VARIABLE = {
    "type": "object",
    "additionalProperties": True,
    "properties": {
        "name": {"type": "string", "description": "The variable's name."},
        "value": {"type": "string", "description": "The variable's value. Put quotes around a number, true or false."},
    },
}


class Resources(OpenModel):
    limits: Object | None = None
    """The most that the container may use."""
    requests: Object | None = None
    """What the scheduler reserves for the container."""


class Container(OpenModel):
    name: str = Field(max_length=63)
    """The container's name."""
    image: str = Field(min_length=1)
    """The container's image. The training container needs sh, Python 3.9 or newer, and torch 2.1 or newer."""
    command: list[str] | None = None
    """The command, usually torchrun. If the image's ENTRYPOINT runs torchrun instead, the job uses the stock
    handler."""
    args: list[str] | None = None
    """The command's arguments."""
    env: list[Annotated[Object, WithJsonSchema(_VARIABLE)]] | None = None
    """Environment variables. They override the variables that ElasticJob sets."""
    volume_mounts: list[Object] | None = None
    """Volume mounts. Unless you mount a volume at /dev/shm, ElasticJob mounts one there that is backed by memory."""
    resources: Resources | None = None
    """The container's requests and limits."""

    @property
    def gpu_limits(self) -> dict[str, int]:
        """By the resource's name, for any vendor."""
        return gpus.counted((self.resources and self.resources.limits) or {})

    @property
    def gpus(self) -> int:
        return sum(self.gpu_limits.values())


class PodSpec(OpenModel):
    containers: list[Container] = Field(min_length=1, max_length=64)
    """The first container trains, unless the annotation elasticjob.dev/container names another."""
    volumes: list[Object] | None = None
    """The pod's volumes."""


class PodMetadata(OpenModel):
    labels: dict[str, str] | None = None
    """Labels for every worker pod."""
    annotations: dict[str, str] | None = None
    """Annotations for every worker pod."""


class PodTemplate(Model):
    model_config = ConfigDict(
        json_schema_extra=validations(
            rule(
                f"!has(self.metadata) || !has(self.metadata.annotations) || "
                f"!('{CONTAINER_ANNOTATION}' in self.metadata.annotations) || "
                f"self.spec.containers.exists(c, c.name == self.metadata.annotations['{CONTAINER_ANNOTATION}'])",
                f"the annotation {CONTAINER_ANNOTATION} names no container of the template",
            )
        )
    )

    metadata: PodMetadata | None = None
    """Metadata for every worker pod."""
    spec: PodSpec
    """A pod's spec, with any of its fields. restartPolicy is always Never."""

    @property
    def labels(self) -> dict[str, str]:
        return (self.metadata and self.metadata.labels) or {}

    @property
    def trainer(self) -> Container:
        name = ((self.metadata and self.metadata.annotations) or {}).get(CONTAINER_ANNOTATION)
        return next(
            (container for container in self.spec.containers if container.name == name), self.spec.containers[0]
        )
