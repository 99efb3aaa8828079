"""Calls to the API server, with plain dictionaries: the client's typed models reject fields that they do not know."""

import json
import os
from http import HTTPStatus
from typing import Any

from kubernetes.aio import config
from kubernetes.aio.client import ApiClient

from elasticjob_operator.api import names
from elasticjob_operator.api.base import Object

_TIMEOUT_SECONDS = 15
TORCHELASTIC = "TorchElastic"  # its kind is the same as ours
_PATHS = {
    "Pod": "/api/v1/namespaces/{}/pods",
    "Service": "/api/v1/namespaces/{}/services",
    "ConfigMap": "/api/v1/namespaces/{}/configmaps",
    "Secret": "/api/v1/namespaces/{}/secrets",
    "Event": "/api/v1/namespaces/{}/events",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    names.KIND: f"/apis/{names.API_VERSION}/namespaces/{{}}/{names.PLURAL}",
    TORCHELASTIC: "/apis/elastic.pytorch.org/v1alpha1/namespaces/{}/elasticjobs",
}


class ApiError(Exception):
    def __init__(self, code: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code, self.reason = code, reason


def path(kind: str, namespace: str, *rest: str) -> str:
    return "/".join([_PATHS[kind].format(namespace), *rest])


async def connect() -> "Kube":
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()
    else:
        await config.load_kube_config()
    return Kube(ApiClient())


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def close(self) -> None:
        await self._client.close()

    async def text(
        self, method: str, url: str, body: Any = None, content_type: str = "application/json", **query: object
    ) -> str:
        request = await self._client.param_serialize(
            method,
            url,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        text: str = (await response.read()).decode(errors="replace")
        if response.status < HTTPStatus.BAD_REQUEST:
            return text
        status = json.loads(text) if response.getheader("Content-Type") == "application/json" else {}
        raise ApiError(response.status, status.get("message", text), status.get("reason", ""))

    async def call(self, method: str, url: str, body: Any = None, **options: Any) -> Object:
        result: Object = json.loads(await self.text(method, url, body, **options))
        return result

    async def call_if_there(self, method: str, url: str, body: Any = None, **options: Any) -> Object | None:
        try:
            return await self.call(method, url, body, **options)
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def create(self, body: Object, **options: str) -> Object | None:
        """None if the name is taken. Strict, so that a mistyped field in a template is refused, not dropped."""
        url = path(body["kind"], body["metadata"]["namespace"])
        try:
            return await self.call("POST", url, body, fieldValidation="Strict", **options)
        except ApiError as error:
            if error.reason == "AlreadyExists":
                return None
            raise

    async def set_fields(self, url: str, fields: Object) -> Object:
        """Each key is a JSON pointer, and its value replaces all that is there."""
        patch = [{"op": "add", "path": pointer, "value": value} for pointer, value in fields.items()]
        return await self.call("PATCH", url, patch, content_type="application/json-patch+json")

    async def delete(self, kind: str, namespace: str, name: str, uid: str) -> Object | None:
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        return await self.call_if_there("DELETE", path(kind, namespace, name), options)
