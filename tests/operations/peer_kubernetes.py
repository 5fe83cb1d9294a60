"""deploy/kubernetes under Kubernetes's real controllers."""

import time
from functools import partial
from subprocess import CalledProcessError

import pytest

from control_plane import DEFAULT, ControlPlane
from hosts import ROUTER
from rig import await_members
from watched import Etcd, eventually

WITH_ETCD = {"  - coordinator.yaml": "  - coordinator-etcd.yaml"}


@pytest.fixture
def cluster(rig):
    return ControlPlane(rig)


@pytest.fixture
def apply(cluster, root):
    return partial(cluster.apply, root / "deploy/kubernetes")


def await_outcome(cluster):
    def look():
        cluster.find_pod("")
        job = cluster.call("GET", "/apis/batch/v1/namespaces/default/jobs/train")
        return {c["type"] for c in job["status"].get("conditions", [])} & {"Complete", "Failed"}

    return eventually(look, "the job has ended").pop()


def time_successors(cluster, pods, began):
    """Puts each pod's successor in its place, and returns how many seconds each took to run."""
    delays = {}

    def all_run():
        for prefix in pods.keys() - delays.keys():
            if successor := cluster.find_pod(prefix, after=pods[prefix]):
                pods[prefix], delays[prefix] = successor, round(time.monotonic() - began)
        return len(delays) == len(pods)

    eventually(all_run, f"{', '.join(pods)} have successors")
    return dict(sorted(delays.items()))


def test_the_token_is_made_once_and_gives_no_rights(cluster, apply):
    apply()
    token = cluster.secret("muster")["token"]
    apply()
    assert cluster.secret("muster")["token"] == token
    rights = ("auth", "can-i", "--list")
    anyones = cluster.kubectl(*rights, "--as=system:serviceaccount:default:nobody")
    assert cluster.kubectl(*rights, "--token", token) == anyones
    with pytest.raises(CalledProcessError):
        cluster.kubectl("get", "secret", "muster", "--as=system:serviceaccount:default:janitor")

    cluster.kubectl("delete", "secret/muster", "serviceaccount/muster-token")
    apply()
    assert cluster.secret("muster")["token"] != token


@pytest.mark.parametrize("edits", [{}, WITH_ETCD], ids=["volume", "etcd"])
def test_the_pods_of_lost_nodes_are_replaced(cluster, apply, edits):
    apply(edits)
    prefixes = ("coordinator-0", "janitor") if edits else ("coordinator-0", "janitor", "train-0")
    pods = {prefix: cluster.await_pod(prefix) for prefix in prefixes}
    began = time.monotonic()
    for pod in pods.values():
        cluster.lose_node_of(pod)
    cluster.run(cluster.await_pod("janitor", after=pods["janitor"]))
    print(time_successors(cluster, pods, began))


def test_ten_losses_and_evictions_of_an_index_neither_slow_nor_end_the_job(cluster, apply):
    """With a delay that doubled, the fifth would take longer than any wait here."""
    apply({"terminationGracePeriodSeconds: 70": "terminationGracePeriodSeconds: 3"})
    cluster.run(cluster.await_pod("janitor"))
    pods = {f"train-{index}": cluster.await_pod(f"train-{index}") for index in range(3)}
    for _ in range(10):
        lost, evicted, deleted = pods.values()
        began = time.monotonic()
        cluster.lose_node_of(lost)
        name = evicted["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.call("POST", f"{DEFAULT}/pods/{name}/eviction", eviction)
        cluster.exit(evicted, 137)  # It was too slow to leave.
        cluster.call("DELETE", f"{DEFAULT}/pods/{deleted['metadata']['name']}")
        print(time_successors(cluster, pods, began))
    for pod in pods.values():
        cluster.exit(pod, 0)
    assert await_outcome(cluster) == "Complete"


@pytest.mark.parametrize(("program", "tries"), [("false", 3), ("no-such-program", 1)])
def test_a_program_that_always_fails_ends_the_job(cluster, apply, hosts, program, tries):
    apply()
    cluster.run(cluster.await_pod("janitor"))
    cluster.run(cluster.await_pod("coordinator-0"), hosts[3].enter).await_log("listening on")
    pods = [None] * 3
    for _ in range(tries):
        pods = [cluster.await_pod(f"train-{i}", after=pod) for i, pod in enumerate(pods)]
        edits = {"fashion-mnist": [program]}
        runs = [cluster.run(pod, hosts[i].enter, edits) for i, pod in enumerate(pods)]
        for pod, code in zip(pods, [run.wait() for run in runs], strict=True):
            cluster.exit(pod, code)
    assert await_outcome(cluster) == "Failed"


@pytest.fixture(scope="module", autouse=True)
def coordinators_name(hosts):
    with open("/etc/hosts", "a") as names:
        names.write(f"{hosts[3].ip} coordinator-0.coordinator\n")


@pytest.mark.parametrize("elected", [False, True], ids=["volume", "etcd"])
def test_the_commands_train_and_a_successor_takes_over_from_a_dead_or_a_live_pod(
    rig, cluster, apply, hosts, training, elected
):
    apply(WITH_ETCD if elected else {})
    etcd = {"etcd:2379": Etcd(rig.stack, rig.folder, 1, host=ROUTER).urls} if elected else {}
    cluster.run(cluster.await_pod("coordinator-0"), hosts[3].enter, etcd)

    def start(index, host):
        edits = {"fashion-mnist": [*training.pace, "fashion-mnist"]}
        edits["3000"] = [training.steps, "--json"]
        return cluster.run(cluster.await_pod(f"train-{index}"), hosts[host].enter, edits)

    pods = [start(index, index) for index in range(3)]
    await_members(pods[1], 6)
    pods[0].kill()
    await_members(pods[1], 4)
    pods[0] = start(0, 0)
    await_members(pods[0], 6)

    forgotten, pods[2] = pods[2], start(2, 3)
    assert forgotten.wait() == 0
    await_members(pods[2], 6)
    assert training.finish(*pods) == [*range(6)]
    assert not any(cluster.secret("muster")["token"] in pod.log for pod in pods)
