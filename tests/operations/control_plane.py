"""Kubernetes's real API server and controllers. The scheduler and the kubelets are played."""

import base64
import itertools
import json
import os
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from hosts import ROUTER
from watched import TIMEOUT, Etcd, eventually

TOOLS = Path(os.environ["PEERS"]) / "kubernetes/bin"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")  # The testbed has its own /run.
DEFAULT = "/api/v1/namespaces/default"


def now():
    return datetime.now(UTC).strftime("%FT%TZ")


class ControlPlane:
    def __init__(self, rig):
        self.rig = rig
        self.folder = rig.folder / "kubernetes"
        self.folder.mkdir()
        self.port = rig.new_address().split(":")[1]
        self.certificate = self.folder / "apiserver.crt"
        self._numbers = itertools.count()
        self._lost = set()
        key, users, config = (self.folder / name for name in ("key", "users", "config"))
        subprocess.run(["openssl", "genrsa", "-out", key], check=True)
        users.write_text("secret,admin,1,system:masters\n")
        rig.start(
            TOOLS / "kube-apiserver",
            *("--etcd-servers", Etcd(rig.stack, self.folder, 1).urls[0], "--cert-dir", self.folder),
            *("--token-auth-file", users, "--authorization-mode=RBAC"),
            *("--bind-address=127.0.0.1", "--secure-port", self.port),
            *("--service-account-key-file", key, "--service-account-signing-key-file", key),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.79.0.0/24"),
            *("--advertise-address", ROUTER),
        )
        server = {"server": f"https://127.0.0.1:{self.port}"}
        settings = {
            "clusters": [
                {"name": "c", "cluster": {**server, "certificate-authority": "apiserver.crt"}}
            ],
            "users": [{"name": "u", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "test",
        }
        config.write_text(json.dumps(settings))
        self._await("/services/kubernetes")
        rig.start(
            *(TOOLS / "kube-controller-manager", "--kubeconfig", config, "--secure-port=0"),
            *("--service-account-private-key-file", key, "--leader-elect=false"),
            *("--flex-volume-plugin-dir", self.folder / "plugins"),
            # A node is lost when the test says so, and any number of them may be.
            *("--node-monitor-grace-period=1h", "--node-monitor-period=1s"),
            *("--unhealthy-zone-threshold=1", "--node-eviction-rate=10"),
        )
        self._await("/serviceaccounts/default")
        self._add_node()

    def call(self, method, path, body=None):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": "Bearer secret", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"https://127.0.0.1:{self.port}{path}", data, headers, method=method)
        trust = ssl.create_default_context(cafile=self.certificate)
        with urlopen(request, timeout=TIMEOUT, context=trust) as response:
            return json.load(response)

    def kubectl(self, *arguments):
        command = [TOOLS / "kubectl", "--kubeconfig", self.folder / "config"]
        command += ["--cache-dir", self.folder / "cache", *arguments]
        return subprocess.check_output(command, text=True, timeout=TIMEOUT)

    def apply(self, manifests, edits=None):
        """Applies a folder, with each text that is a key of `edits` replaced."""
        copy = shutil.copytree(manifests, self.folder / f"manifests-{next(self._numbers)}")
        for old, new in (edits or {}).items():
            paths = [path for path in copy.glob("*.yaml") if old in path.read_text()]
            assert paths, old
            for path in paths:
                path.write_text(path.read_text().replace(old, new))
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", copy)

    def secret(self, name):
        def look():
            return self.call("GET", f"{DEFAULT}/secrets/{name}").get("data")

        data = eventually(look, "the secret is filled in")
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def await_pod(self, prefix, after=None):
        """The running pod whose name starts so, once that is another than `after`."""
        return eventually(lambda: self.find_pod(prefix, after), f"a new pod {prefix} runs")

    def find_pod(self, prefix, after=None):
        time.sleep(0.1)
        for pod in self.tend():
            about = pod["metadata"]
            is_new = not after or about["uid"] != after["metadata"]["uid"]
            runs = pod["status"]["phase"] == "Running" and "deletionTimestamp" not in about
            if about["name"].startswith(prefix) and is_new and runs:
                return pod
        return None

    def tend(self):
        """Starts each new pod on a node of its own, and ends those that are being deleted."""
        pods = self.call("GET", f"{DEFAULT}/pods")["items"]
        for pod in pods:
            about, node = pod["metadata"], pod["spec"].get("nodeName")
            path = f"{DEFAULT}/pods/{about['name']}"
            if node is None:
                binding = {
                    "metadata": {"name": about["name"]},
                    "target": {"name": self._add_node()},
                }
                self.call("POST", f"{path}/binding", binding)
                self._report(pod, "Running", {"running": {"startedAt": now()}})
            elif about.get("deletionGracePeriodSeconds") and node not in self._lost:
                self.exit(pod, 143)
                with suppress(HTTPError):  # The janitor may have been first.
                    self.call("DELETE", path, {"gracePeriodSeconds": 0})
        return pods

    def exit(self, pod, code):
        state = {"terminated": {"exitCode": code, "finishedAt": now()}}
        self._report(pod, "Failed" if code else "Succeeded", state)

    def lose_node_of(self, pod):
        """As the controllers do when a kubelet has been silent for a while."""
        node = pod["spec"]["nodeName"]
        self._lost.add(node)
        status = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        self.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": status})

    def run(self, pod, on=(), edits=None):
        """Starts the pod's command outside any image, with its volumes in folders."""
        spec = pod["spec"]
        (container,) = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        folders = {
            mount["mountPath"]: self._fill(volumes[mount["name"]], spec)
            for mount in container["volumeMounts"]
        }

        def moved(word):
            above = next((path for path in folders if word.startswith(path + "/")), None)
            return f"{folders[above]}{word.removeprefix(above)}" if above else word

        variables = {"MUSTER_TOKEN": "", "PATH": f"{self.rig.build / 'bin'}:{os.environ['PATH']}"}
        variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": self.port}
        for entry in container.get("env", []):
            if field := entry.get("valueFrom", {}).get("fieldRef"):
                value = pod["metadata"]["labels"][field["fieldPath"].split("'")[1]]
            else:
                value = moved(entry["value"])
            variables[entry["name"]] = value
        edits = {"python3": [sys.executable], **(edits or {})}
        words = container["command"] + container.get("args", [])
        command = [new for word in words for new in edits.get(word, [moved(word)])]
        return self.rig.start(*command, on=on, **variables)

    def _fill(self, volume, spec):
        folder, files = self.folder / f"volume-{next(self._numbers)}", {}
        if secret := volume.get("secret"):
            data = self.secret(secret["secretName"])
            files = {item["path"]: data[item["key"]] for item in secret["items"]}
        elif config := volume.get("configMap"):
            files = self.call("GET", f"{DEFAULT}/configmaps/{config['name']}")["data"]
        elif "projected" in volume:
            token = self.kubectl("create", "token", spec["serviceAccountName"]).strip()
            files = {"token": token, "namespace": "default", "ca.crt": self.certificate.read_text()}
            folder = ACCOUNT
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(content)
        return folder

    def _await(self, path):
        def exists():
            time.sleep(0.2)
            with suppress(OSError):
                return self.call("GET", DEFAULT + path)

        eventually(exists, f"there is {path}")

    def _add_node(self):
        name = f"node-{next(self._numbers)}"
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
        return name

    def _report(self, pod, phase, state):
        ready = {"type": "Ready", "status": str(phase == "Running"), "lastTransitionTime": now()}
        container = {"name": pod["spec"]["containers"][0]["name"], "state": state}
        status = {"phase": phase, "conditions": [ready], "containerStatuses": [container]}
        self.call("PATCH", f"{DEFAULT}/pods/{pod['metadata']['name']}/status", {"status": status})
