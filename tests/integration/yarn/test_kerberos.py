import shlex

import pytest

from autoscaler import AutoscalerError, Pool, Profile
from tests.integration.clusters.lab import PATIENCE
from tests.integration.yarn.secure_cluster import NO_PROXY_USER, USER, secure_cluster


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with secure_cluster(tmp_path_factory.mktemp("secure")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


def test_a_worker_reads_hdfs_as_the_keytabs_user_by_its_delegation_token(secure, tmp_path):
    (tmp_path / "data.txt").write_text("shipped\n")
    staged = shlex.join([*secure.hdfs, "-cat", "/user/etl/.autoscaler-*/*"])
    command = ["sh", "-c", f'{{ cat data.txt && {staged}; }} >"$0" 2>"$0.err"', tmp_path / "seen"]
    profile = Profile(command=command, files=[tmp_path / "data.txt"], memory=512, max_failures=1)
    with Pool({"etl": profile}, manager={"kind": "yarn", "principal": USER, "keytab": secure.keytab}) as pool:
        pool.scale("etl", 1)
        pool.wait_done(timeout=PATIENCE)
    assert (tmp_path / "seen").read_text() == "shipped\n" * 2


def test_a_worker_runs_for_a_user_who_has_only_a_ticket(secure, tmp_path, monkeypatch):
    secure.kinit(USER, tmp_path / "ticket")
    monkeypatch.setenv("KRB5CCNAME", str(tmp_path / "ticket"))
    (tmp_path / "data.txt").write_text("shipped\n")
    profile = Profile(["cp", "data.txt", tmp_path / "seen"], files=[tmp_path / "data.txt"], workers=1, max_failures=1)
    with Pool({"etl": profile}, manager="yarn") as pool:
        pool.wait_done(timeout=PATIENCE)
    assert (tmp_path / "seen").read_text() == "shipped\n"


def error_message(**keys):
    with pytest.raises(AutoscalerError) as failure, Pool({"etl": Profile("true")}, manager={"kind": "yarn", **keys}):
        pass
    return str(failure.value)


def test_a_failed_login_is_explained(secure):
    assert "no ticket; run kinit" in error_message()
    assert "cannot log in" in error_message(principal="nobody@EXAMPLE.COM", keytab=secure.keytab)


def test_a_tickets_user_is_told_which_setting_the_cluster_lacks(secure, tmp_path, monkeypatch):
    secure.kinit(NO_PROXY_USER, tmp_path / "ticket")
    monkeypatch.setenv("KRB5CCNAME", str(tmp_path / "ticket"))
    assert "hadoop.proxyuser.guest.users set to guest" in error_message()
