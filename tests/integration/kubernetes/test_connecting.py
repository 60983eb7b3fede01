"""Credentials, contexts and namespaces."""

import base64
import copy
import tempfile
from pathlib import Path

import pytest
import yaml

from autoscaler.conformance.application import refused
from autoscaler.managers.kubernetes import credentials
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import Capability
from tests.integration.kubernetes_cluster import files
from tests.support.waiting import wait_until


@pytest.fixture
def config(namespace, kubernetes):
    config = yaml.safe_load(namespace.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["certificate-authority"] = str(kubernetes.folder / "api.crt")
    return config


@pytest.fixture
def saved(config, tmp_path):
    def saved():
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        return str(tmp_path / "kubeconfig")

    return saved


def leases(kubernetes, namespace):
    return kubernetes.api(f"/apis/coordination.k8s.io/v1/namespaces/{namespace.name}/leases")["items"]


def test_the_context_and_then_the_key_choose_the_namespace(kubernetes, namespace, new_pool, config, saved):
    ours = copy.deepcopy(config["contexts"][0]) | {"name": "ours"}
    config["contexts"][0]["context"]["namespace"] = "default"
    config["contexts"].append(ours)
    with refused(Reason.UNAUTHENTICATED, 'cannot list resource "pods".* namespace "default"'):
        new_pool(kubeconfig=saved())
    new_pool(kubeconfig=saved(), context="ours")
    new_pool(kubeconfig=saved(), namespace=namespace.name)
    assert len(leases(kubernetes, namespace)) == 2


def test_a_login_command_and_an_inline_certificate_work_and_leave_no_copy(
    new_pool, config, saved, tmp_path, monkeypatch
):
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    certificate = Path(cluster.pop("certificate-authority")).read_bytes()
    cluster["certificate-authority-data"] = base64.b64encode(certificate).decode()
    version = "client.authentication.k8s.io/v1"
    answer = f'{{"apiVersion": "{version}", "kind": "ExecCredential", "status": {{"token": "{user.pop("token")}"}}}}'
    user["exec"] = {"apiVersion": version, "command": "/bin/echo", "args": [answer]}
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    assert new_pool(kubeconfig=saved()).update().nodes
    assert not [each for each in (tmp_path / "tmp").iterdir() if each.is_file()]


def test_wrong_credentials_are_named(new_pool, config, saved):
    config["users"][0]["user"]["token"] = "expired"
    with refused(Reason.UNAUTHENTICATED, "does not accept the credentials"):
        new_pool(kubeconfig=saved())
    config["users"][0]["user"] = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/false"}}
    with refused(Reason.UNAUTHENTICATED, "login command '/bin/false'"):
        new_pool(kubeconfig=saved())
    config["users"][0]["user"] = {"token": "expired"}
    del config["clusters"][0]["cluster"]["certificate-authority"]
    with refused(Reason.UNAVAILABLE, "certificate verify failed"):
        new_pool(kubeconfig=saved())


def test_a_namespace_that_does_not_exist_is_named(kubernetes, new_pool):
    with refused(Reason.INVALID_ARGUMENT, 'namespaces "nowhere" not found'):
        new_pool(kubeconfig=str(kubernetes.admin_kubeconfig), namespace="nowhere")


def test_rights_in_one_namespace_do_for_all_but_constraints(kubernetes, namespace, new_pool, config, saved):
    kubernetes.api(f"{namespace.path}/serviceaccounts", "POST", {"metadata": {"name": "modest"}})
    roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/rolebindings"
    binding = {
        "metadata": {"name": "modest"},
        "roleRef": kubernetes.api(roles)["items"][0]["roleRef"],
        "subjects": [{"kind": "ServiceAccount", "name": "modest"}],
    }
    kubernetes.api(roles, "POST", binding)
    token = kubernetes.api(f"{namespace.path}/serviceaccounts/modest/token", "POST", {})["status"]["token"]
    config["users"][0]["user"]["token"] = token
    pool = new_pool(kubeconfig=saved())
    assert Capability.CONSTRAINTS not in pool.info.capabilities
    assert pool.running(pool.send()).node


def test_inside_a_cluster_the_pods_of_a_run_go_with_its_own_pod(
    kubernetes, namespace, new_pool, config, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
    (tmp_path / "ca.crt").write_bytes((kubernetes.folder / "api.crt").read_bytes())
    (tmp_path / "namespace").write_text(namespace.name)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    inside = {"KUBERNETES_SERVICE_HOST": files.API_HOST, "KUBERNETES_SERVICE_PORT": files.API_PORT}
    for name, value in {**inside, "POD_NAME": "driver", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    spec = {"schedulerName": "none", "containers": [{"name": "driver", "image": files.IMAGE}]}
    kubernetes.api(f"{namespace.path}/pods", "POST", {"metadata": {"name": "driver"}, "spec": spec})

    transient, durable = new_pool(kubeconfig=""), new_pool(kubeconfig="", lease=600)
    transient_worker, durable_worker = transient.send(), durable.send()
    transient.running(transient_worker)
    name = durable.running(durable_worker).native_id
    kubernetes.api(f"{namespace.path}/pods/driver", "DELETE")
    transient.exit_of(transient_worker)
    wait_until(lambda: [pod["metadata"]["name"] for pod in kubernetes.pods(namespace.name)] == [name])
    assert len(leases(kubernetes, namespace)) == 1
