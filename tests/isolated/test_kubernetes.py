"""`skerry launch --on kubernetes`, on a real API server and controllers. The tests play kubelet."""

import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from skerry.cli.launch.flags import LaunchFlags
from skerry.cli.launch.launcher import Launcher
from skerry.common.config.recipe_file import recipe_from
from skerry.common.errors import SkerryError
from skerry.deploy import launches, registry
from skerry.deploy.schedulers import SCHEDULERS
from testbed import tiny
from testbed.harness import HOSTILE, SKERRY, Cluster, call, refusal, run, wait_for
from tests.released import pinned
from tests.support import FAKES
from tests.support.servers import required

KUBERNETES = SCHEDULERS["kubernetes"]


def kubectl(*arguments):
    return call("kubectl", *arguments)


def listed(kinds, *flags):
    return json.loads(kubectl("get", kinds, "--output=json", *flags))["items"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(8)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form, serialization.NoEncryption())
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    place = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "lab", "cluster": place}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "current-context": "lab",
    }
    (folder / "config").write_text(yaml.safe_dump(config))
    with Cluster(folder) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("REAL_KUBECTL", required("kubectl"))
        patch.setenv("PATH", f"{FAKES}/bin:{os.environ['PATH']}")
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        cluster.spawn("etcd", [required("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync"])
        flags = "--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1"
        flags += "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"
        flags += f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"
        flags += tuple(f"--service-account-{it}-file={folder}/key" for it in ("key", "signing-key"))
        flags += "--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"
        cluster.spawn("api", [required("kube-apiserver"), *flags])
        wait_for(lambda: run("kubectl", "get", "--raw=/readyz").stdout == "ok")
        flags = f"--kubeconfig={folder}/config", "--leader-elect=false", "--secure-port=0"
        cluster.spawn("controllers", [required("kube-controller-manager"), *flags])
        yield


@pytest.fixture
def namespace(server):
    kubectl("create", "namespace", name := f"team-{secrets.token_hex(2)}")
    kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("config", "set-context", "--current", f"--namespace={name}")
    wait_for(lambda: listed("serviceaccounts"))
    return name


@pytest.fixture
def launch(namespace, tmp_path, model):
    def start(**flags):
        gpus, output = ("8xa100", "2x4xl4"), f"file://{tmp_path}/{HOSTILE}"
        flags = LaunchFlags("k", "kubernetes", output, gpus, image="skerry:1", **flags)
        launcher = Launcher(recipe_from(tiny.sections(tmp_path, model)), flags)
        return pool.submit(launcher.launch, yes=True)

    with ThreadPoolExecutor() as pool:
        yield start


def set_head(**status):
    (pod,) = wait_for(lambda: listed("pods", "--selector=app.kubernetes.io/component=head"))
    flags = "--subresource=status", "--patch", json.dumps({"status": status})
    kubectl("patch", "pod", pod["metadata"]["name"], *flags)
    return pod


def start_head():
    return set_head(phase="Running", conditions=[{"type": "Ready", "status": "True"}])


def is_clear():
    return not listed("jobs,secrets,services") and not registry.known()


def test_a_run_under_the_restricted_policy(launch, cluster, toy, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "may-write")
    kubectl("create", "serviceaccount", "writer")
    own = {"toleration": ["spot=true:NoSchedule"], "pull_secret": ["registry"]}
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    (path := tmp_path / "runtime.json").write_text(
        json.dumps(runtime | {"metadata": {"name": "nvidia"}})
    )
    kubectl("create", f"--filename={path}")
    own |= {"runtime_class": "nvidia"}
    launching = launch(node_selector=["a=b"], service_account="writer", **own)
    assert len(wait_for(lambda: listed("pods"))) == len(listed("jobs")) == 1
    head = start_head()["spec"]
    launched = launching.result()
    assert f"--output={launched.output}".replace("$", "$$") in head["containers"][0]["args"]
    assert head["serviceAccountName"] == "writer" and launched.mirror
    learners = [it["spec"] for it in listed("pods", "--selector=app.kubernetes.io/component!=head")]
    asked = [it["containers"][0]["resources"]["requests"] for it in learners]
    assert [it["nvidia.com/gpu"] for it in asked] == ["8", "4", "4"] and asked[0]["memory"]
    assert asked[0]["ephemeral-storage"] and learners[0]["runtimeClassName"] == "nvidia"
    for it in learners:
        assert {"spot", "nvidia.com/gpu"} <= {each["key"] for each in it["tolerations"]}
        assert it["imagePullSecrets"] == [{"name": "registry"}] and it["nodeSelector"] == {"a": "b"}
        name = it["containers"][0]["envFrom"][0]["secretRef"]["name"]
        assert it["serviceAccountName"] == "default"
        assert [*json.loads(kubectl("get", "secret", name, "-ojson"))["data"]] == ["SKERRY_JOIN"]

    # A syncer with the manifests' credentials plays the head.
    objects = yaml.safe_load_all((launched.folder / "kubernetes.yaml").read_text())
    cluster.directory.path.mkdir()
    cluster.directory.credentials_file.write_text(next(objects)["stringData"]["credentials.json"])
    monkeypatch.setenv("FAKE_FORWARD", cluster.start(sync={"interval_steps": 4}).address)
    toy("a")
    cluster.await_rounds(1)
    assert "keep paying" in call(*SKERRY, "pause", "k")
    assert "not exported" in refusal(*SKERRY, "down", "k")

    cluster.syncer.kill()
    set_head(phase="Succeeded")
    assert wait_for(lambda: KUBERNETES.outcome(launched) is True)
    kubectl("patch", f"job/{launched.id}-head", '--patch={"spec": {"ttlSecondsAfterFinished": 0}}')
    wait_for(lambda: not listed("jobs,pods"))
    assert KUBERNETES.outcome(launched) is False, "its Job is gone, and this head wrote no model"
    call(*SKERRY, "down", "k")
    assert is_clear()


@pytest.mark.parametrize(("gpus", "is_late"), [(4, False), (12, True)])
def test_a_quota_is_reported_whether_it_refuses_one_pod_or_their_sum(launch, gpus, is_late):
    kubectl("create", "quota", "gpus", f"--hard=requests.nvidia.com/gpu={gpus}")
    wait_for(lambda: listed("quota")[0]["status"])
    launching = launch()
    if is_late:
        start_head()
    with pytest.raises(SkerryError, match=r"exceeded quota.*Nothing is left running"):
        launching.result()
    assert is_clear()


def test_a_head_that_cannot_write_gets_no_learners(launch):
    launching = launch()
    state = {"terminated": {"exitCode": 2, "reason": "Error", "message": "Cannot write to it."}}
    set_head(phase="Failed", containerStatuses=[{"name": "skerry", "state": state}])
    with pytest.raises(SkerryError, match=r"The head did not start\. Error: Cannot write to it"):
        launching.result()
    assert is_clear()


def test_a_released_launch_record_is_taken_down(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_STATE", str(pinned.restore("v1", tmp_path / "v1") / "state"))
    launched, there = registry.require("launched"), "--namespace=team"
    kubectl("create", "namespace", "team")
    kubectl("create", "secret", "generic", "old", there)
    kubectl("label", "secret", "old", f"app.kubernetes.io/instance={launched.id}", there)
    launches.down(launched, force=True)
    assert not listed("secrets", there) and not registry.known()
