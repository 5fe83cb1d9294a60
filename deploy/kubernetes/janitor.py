"""janitor.py SELECTOR: has Kubernetes replace these pods of its namespace when they are lost.

No setting of a Job or a StatefulSet does either of its two tasks.
"""

import json
import os
import ssl
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The Job doubles an index's delay with each failure, even with those that its policy ignores.
IGNORED_FAILURES = "batch.kubernetes.io/job-index-ignored-failure-count"
INTERVAL = 3  # Seconds.


def call(method: str, path: str, body: object = None) -> Any:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
    request = Request(
        f"https://{server}/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/pods{path}",
        data=None if body is None else json.dumps(body).encode(),
        headers={
            # The kubelet renews this file.
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
            "Content-Type": f"application/{kind}",
        },
        method=method,
    )
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' authorities lack a key id.
    with urlopen(request, timeout=30, context=trust) as response:
        return json.load(response)


def forget_evictions(pod: Any) -> None:
    about = pod["metadata"]
    if IGNORED_FAILURES in about.get("annotations", {}):
        change = {"uid": about["uid"], "annotations": {IGNORED_FAILURES: None}}
        call("PATCH", f"/{about['name']}/status", {"metadata": change})


def end_if_overdue(pod: Any) -> None:
    """Only its kubelet would report a pod's end, and until then the pod has no successor."""
    about = pod["metadata"]
    deadline = about.get("deletionTimestamp")
    if not deadline or datetime.now(UTC) <= datetime.fromisoformat(deadline):
        return
    identity = {"uid": about["uid"]}  # A successor may have the same name.
    if pod["status"]["phase"] not in ("Failed", "Succeeded"):
        cause = {"type": "DisruptionTarget", "status": "True", "reason": "GracePeriodOver"}
        status = {"phase": "Failed", "conditions": [cause]}
        call("PATCH", f"/{about['name']}/status", {"metadata": identity, "status": status})
        print(f"{about['name']} has outlasted its grace period, and counts as lost", flush=True)
    if about.get("deletionGracePeriodSeconds"):
        call("DELETE", f"/{about['name']}", {"gracePeriodSeconds": 0, "preconditions": identity})


def sweep(selector: str) -> None:
    # Version 0 is answered from the API server's cache.
    for pod in call("GET", f"?resourceVersion=0&labelSelector={quote(selector)}")["items"]:
        try:
            forget_evictions(pod)
            end_if_overdue(pod)
        except OSError as error:
            print(f"cannot change {pod['metadata']['name']}: {error}", file=sys.stderr)


def main() -> None:
    (selector,) = sys.argv[1:]
    while True:
        try:
            sweep(selector)
        except OSError as error:
            print(f"cannot list the pods: {error}", file=sys.stderr)
        time.sleep(INTERVAL)


if __name__ == "__main__":
    main()
