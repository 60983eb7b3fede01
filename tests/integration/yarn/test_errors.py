"""Each set-up mistake gives one message. Left to itself, Hadoop would retry some of them for 15 minutes."""

import re
import shutil
import socket

import pytest

from tests.support.cli import autoscaler

PROFILE = '[profiles.etl]\ncommand = "true"\nworkers = 1\n'


def error_message(folder, name, keys=""):
    pool_file = folder / "pool.toml"
    pool_file.write_text(f'name = "{name}"\n[manager]\nkind = "yarn"\n{keys}\n{PROFILE}')
    result = autoscaler("run", pool_file)
    assert result.returncode in (1, 2)
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.fixture
def site(lab, tmp_path, monkeypatch):
    """The client's own copy of yarn-site.xml."""
    folder = shutil.copytree(lab.environment["HADOOP_CONF_DIR"], tmp_path / "conf")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(folder))
    return folder / "yarn-site.xml"


def test_a_wrong_queue(lab, tmp_path, name):
    assert "unknown queue: nightly" in error_message(tmp_path, name, 'queue = "nightly"')
    assert not lab.leftovers(name)


def test_a_wrong_label(lab, tmp_path, name):
    assert "has no label 'gpu'" in error_message(tmp_path, name, 'node_label = "gpu"')


@pytest.mark.parametrize("folder", ["nofs://cluster/staging", "{here}/pool.toml/staging"])
def test_a_staging_dir_that_cannot_be_written_to(lab, tmp_path, name, folder):
    key = f'staging_dir = "{folder.format(here=tmp_path)}"'
    assert "manager.staging_dir: cannot make a folder in" in error_message(tmp_path, name, key)
    assert not lab.applications(name)


def test_a_keytab_for_a_cluster_without_kerberos(lab, tmp_path, name):
    assert "is not kerberos" in error_message(tmp_path, name, 'principal = "etl"\nkeytab = "etl.keytab"')


def test_no_java(lab, tmp_path, name, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert "YARN needs Java" in error_message(tmp_path, name)


def test_no_configuration(site, tmp_path, name):
    site.unlink()
    assert "set HADOOP_CONF_DIR" in error_message(tmp_path, name)


def test_a_broken_configuration(site, tmp_path, name):
    site.write_text("<configuration><property>")
    assert "yarn-site.xml" in error_message(tmp_path, name)


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "silent"])
def test_an_unreachable_resource_manager(site, tmp_path, name, listens):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        address = f"127.0.0.1:{held.getsockname()[1]}"
        site.write_text(
            re.sub(r"(resourcemanager\.address</name>\s*<value>)[^<]+", rf"\g<1>{address}", site.read_text())
        )
        assert f"cannot reach YARN's ResourceManager at {address}" in error_message(tmp_path, name)
