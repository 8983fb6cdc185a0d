"""The Job in examples/cluster/jobset.yaml, under Kubernetes' own API server and Job controller.

There is no JobSet controller and no kubelet. The tests create the Job as JobSet does, and say how
each pod has ended.
"""

import contextlib
import json
import shutil
import subprocess

import pytest
import yaml
from schedulers.programs import INSTALLED, ROOT, search_path, until

from perturbax.launch._schedulers import Seat, find_seat

JOBSET = yaml.safe_load((ROOT / "examples" / "cluster" / "jobset.yaml").read_text())
PATH = search_path(INSTALLED / "kubernetes" / "bin")
PROGRAMS = "etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"

pytestmark = pytest.mark.skipif(
    not all(shutil.which(name, path=PATH) for name in PROGRAMS),
    reason="Install micromamba, with which `make cluster` fetches Kubernetes.",
)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    options = {"cwd": folder, "env": {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": "config"}}

    def kubectl(*words, text=None, check=True):
        command = ["kubectl", *words]
        done = subprocess.run(command, input=text, capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def start(command):
        with open(folder / f"{command.split()[0]}.log", "w") as log:
            daemon = subprocess.Popen(command.split(), stdout=log, stderr=log, **options)
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)

    (folder / "tokens").write_text("test,test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "key", "2048"], check=True, **options)
    with contextlib.ExitStack() as stack:
        start("etcd --unsafe-no-fsync")
        start(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=. "
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --token-auth-file=tokens "
            "--endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount "
            "--service-account-issuer=test --service-account-key-file=key "
            "--service-account-signing-key-file=key"
        )
        server = "--server=https://127.0.0.1:6443", "--certificate-authority=apiserver.crt"
        kubectl("config", "set-cluster", "test", *server)
        kubectl("config", "set-credentials", "test", "--token=test")
        kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
        kubectl("config", "use-context", "test")
        until(lambda: kubectl("get", "namespace", "default", check=False), "the API server")
        start(
            "kube-controller-manager --kubeconfig=config --controllers=job-controller "
            "--leader-elect=false --secure-port=0"
        )
        yield kubectl


class Job:
    def __init__(self, kubectl, namespace):
        self.kubectl = lambda *words, **options: kubectl("-n", namespace, *words, **options)
        (replicated,), name = JOBSET["spec"]["replicatedJobs"], JOBSET["metadata"]["name"]
        job = json.loads(json.dumps(replicated["template"]))
        job["spec"]["template"]["spec"]["subdomain"] = name
        metadata = {"name": f"{name}-{replicated['name']}-0"}
        job |= {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}
        kubectl("create", "namespace", namespace)
        self.kubectl("create", "--validate=strict", "--filename=-", text=json.dumps(job))

    def pods(self):
        """One for each index, in order, once there are as many that have not ended."""

        def find():
            pods = json.loads(self.kubectl("get", "pods", "--output=json"))["items"]
            pods = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
            return sorted(pods, key=rank_of) if len(pods) == 5 else None

        return until(find, "five pods")

    def end(self, pod, status):
        state = {"terminated": {"exitCode": status}}
        container = {"name": "train", "state": state, "image": "", "ready": False}
        phase = "Failed" if status else "Succeeded"
        patch = json.dumps({"status": {"phase": phase, "containerStatuses": [container]}})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


def rank_of(pod):
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])


def failures_of(pod):
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-index-failure-count"])


def seat_of(pod):
    entries = {x["name"]: x for x in pod["spec"]["containers"][0]["env"]}
    variables = {name: x.get("value", "") for name, x in entries.items()}
    label = entries["PERTURBAX_JOB_ID"]["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]
    variables["PERTURBAX_JOB_ID"] = pod["metadata"]["labels"][label]
    assert "JOB_COMPLETION_INDEX" in variables  # A kubelet fills it in.
    return find_seat(variables | {"JOB_COMPLETION_INDEX": str(rank_of(pod))})


def test_only_a_pod_that_is_killed_is_replaced_and_its_seat_and_name_stay(kubectl):
    job = Job(kubectl, "killed")
    before = job.pods()
    job.end(before[0], 137)
    after = job.pods()
    assert after[1:] == before[1:]
    assert [failures_of(pod) for pod in after] == [1, 0, 0, 0, 0]
    address = "{hostname}.{subdomain}:61440".format(**after[0]["spec"])
    uid = job.kubectl("get", "jobs", "--output=jsonpath={.items[0].metadata.uid}")
    seats = [Seat(rank, 5, address, None, uid) for rank in range(5)]
    assert list(map(seat_of, before)) == list(map(seat_of, after)) == seats


def test_ranks_that_have_stopped_on_a_notice_start_again_at_no_cost(kubectl):
    job = Job(kubectl, "stopped")
    for pod in job.pods():
        job.end(pod, 75)
    assert [failures_of(pod) for pod in job.pods()] == [0] * 5


@pytest.mark.parametrize(
    ("status", "reason"),
    [(0, "SuccessPolicy"), (1, "MaxFailedIndexesExceeded"), (87, "PodFailurePolicy")],
)
def test_one_pods_status_ends_the_job_with_a_reason_that_jobset_can_tell(kubectl, status, reason):
    job = Job(kubectl, f"status-{status}")
    job.end(job.pods()[1], status)
    reasons = "--output=jsonpath={.items[*].status.conditions[*].reason}"
    assert reason in until(lambda: job.kubectl("get", "jobs", reasons), "a condition")
