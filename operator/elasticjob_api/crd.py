"""The CustomResourceDefinition, derived from the models."""

from typing import Any

from elasticjob_api import Object, names
from elasticjob_api.base import Model, rule, validations
from elasticjob_api.spec import Spec
from elasticjob_api.status import Status

_COLUMNS = [
    ("Phase", "string", ".status.phase"),
    ("Replicas", "integer", ".spec.replicas"),
    ("World", "integer", ".status.rendezvous.worldSize"),
    ("Round", "integer", ".status.rendezvous.round"),
    ("Restarts", "integer", ".status.restarts"),
    ("Step", "integer", ".status.progress.step"),
    ("Of", "integer", ".status.progress.lastStep"),
    ("Steps/s", "string", ".status.progress.stepsPerSecond"),
    ("Loss", "string", ".status.progress.loss"),
    ("Useful%", "integer", ".status.progress.usefulPercent"),
    ("Problem", "string", ".status.problem"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


_MAY_EDIT_PODS = (
    "oldSelf.spec.suspend || has(oldSelf.status) && has(oldSelf.status.phase) && oldSelf.status.phase == 'Failed' "
    "|| has(self.spec.attempt) && self.spec.attempt != (has(oldSelf.spec.attempt) ? oldSelf.spec.attempt : 0)"
)
_WHEN_TO_EDIT = "this can be changed only while the job is suspended, after it has failed, or with a new spec.attempt"


def _structural(node: Object, definitions: Object, with_defaults: bool) -> Object:
    """Pydantic's JSON schema as Kubernetes wants it: no references, no unions with null, no titles."""
    node = dict(node)
    if "anyOf" in node:
        (only,) = (choice for choice in node.pop("anyOf") if choice != {"type": "null"})
        return _structural({**only, **node}, definitions, with_defaults)
    if "$ref" in node:
        return _structural({**definitions[node.pop("$ref").rpartition("/")[2]], **node}, definitions, with_defaults)
    node.pop("title", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("default") is None or not with_defaults:
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
        node["x-kubernetes-preserve-unknown-fields"] = True
    if "items" in node:
        node["items"] = _structural(node["items"], definitions, with_defaults)
    if "properties" in node:
        fields = {name: _structural(field, definitions, with_defaults) for name, field in node["properties"].items()}
        for field in fields.values():
            # The API server applies nested defaults only inside an object that is there.
            if any("default" in inner for inner in field.get("properties", {}).values()):
                field["default"] = {}
        node["properties"] = fields
    return node


def _schema_of(model: type[Model], description: str, with_defaults: bool) -> Object:
    schema: dict[str, Any] = model.model_json_schema()
    definitions = schema.pop("$defs")
    return _structural({**schema, "description": description}, definitions, with_defaults)


def schema() -> Object:
    return {
        "description": "An elastic PyTorch job, which keeps training while pods are added and removed.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _schema_of(Spec, "The job that you want.", with_defaults=True),
            "status": _schema_of(Status, "The job's current state.", with_defaults=False),
        },
        **validations(
            rule(f"{_MAY_EDIT_PODS} || self.spec.template == oldSelf.spec.template", _WHEN_TO_EDIT, ".spec.template"),
            rule(
                f"{_MAY_EDIT_PODS} || !has(self.spec.groups) || !has(oldSelf.spec.groups) "
                "|| self.spec.groups == oldSelf.spec.groups",
                _WHEN_TO_EDIT,
                ".spec.groups",
            ),
            rule(
                f"size(self.metadata.name) <= {names.MAX_NAME_LENGTH}",
                f"metadata.name may have at most {names.MAX_NAME_LENGTH} characters, since pod names are made from it",
            ),
            rule(
                "self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
                "metadata.name must start with a letter and have no dots, since a Service is named after it",
            ),
            rule(
                "!has(self.spec.groups) || self.spec.groups.all(g, "
                f"size(self.metadata.name) + size(g.name) <= {names.MAX_NAME_AND_ROLE_LENGTH})",
                f"metadata.name and a group's name may have {names.MAX_NAME_AND_ROLE_LENGTH} characters together, "
                "since pod names are made from them",
                ".spec.groups",
            ),
        ),
    }


def definition() -> Object:
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS],
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Helm must not delete it on uninstall: every job would go with it.
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {"kind": names.KIND, "plural": names.PLURAL, "singular": "elasticjob", "shortNames": ["ejob"]},
            "versions": [version],
        },
    }
