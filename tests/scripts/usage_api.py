"""Serves the resource metrics API in metrics-server's place. Each pod's memory use is what the test has written."""

import json
import ssl
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(__file__).parent
VERSION = "metrics.k8s.io/v1beta1"


def pod_metrics(name, labels, memory):
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    metadata = {"name": name, "namespace": "default", "labels": labels}
    containers = [{"name": "trainer", "usage": {"memory": memory}}]
    return {"metadata": metadata, "timestamp": now, "window": "30s", "containers": containers}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/pods" in self.path:
            items = [pod_metrics(*pod) for pod in json.loads((FOLDER / "usage.json").read_text())]
            answer = {"apiVersion": VERSION, "kind": "PodMetricsList", "items": items}
        elif self.path.startswith(f"/apis/{VERSION}"):
            pods = {"name": "pods", "singularName": "", "namespaced": True, "kind": "PodMetrics", "verbs": ["list"]}
            answer = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": VERSION, "resources": [pods]}
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())
        return None


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(FOLDER / "usage.crt", FOLDER / "usage.key")
server = ThreadingHTTPServer(("", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
