import pytest

from autoscaler.managers.yarn.driver import make_driver
from autoscaler.managers.yarn.hadoop.installation import find_installation
from autoscaler.model.errors import AutoscalerError, InvalidInput
from autoscaler.plugins.settings import read_manager


@pytest.fixture
def environment(tmp_path):
    files = {
        "java/lib/server/libjvm.so": "",
        "hadoop/etc/hadoop/yarn-site.xml": "",
        "hadoop/bin/yarn": "#!/bin/sh\necho 'WARNING: old setting'; echo '/jars/*::/a b.jar'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return {"JAVA_HOME": f"{tmp_path}/java", "HADOOP_HOME": f"{tmp_path}/hadoop", "PATH": str(tmp_path)}


def test_hadoop_home_is_enough(environment, tmp_path):
    found = find_installation(environment | {"HADOOP_OPTS": "-Da='b c'", "HADOOP_CLIENT_OPTS": "-Xmx1g"})
    assert found.classpath == (f"{tmp_path}/hadoop/etc/hadoop", "/jars/*", "/a b.jar")
    assert found.java_options == ("-Da=b c", "-Xmx1g")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"JAVA_HOME": ""}, "needs Java, and there is none on PATH"),
        ({"JAVA_HOME": "/missing"}, "'/missing' holds none"),
        ({"HADOOP_HOME": ""}, "configuration is missing; set HADOOP_CONF_DIR"),
        ({"HADOOP_CONF_DIR": "/missing"}, "configuration is missing from '/missing'"),
        ({"HADOOP_OPTS": "'"}, "cannot split HADOOP_OPTS"),
    ],
)
def test_what_is_missing_is_named(environment, change, message):
    with pytest.raises(AutoscalerError, match=message):
        find_installation(environment | change)


def test_javascripts_yarn_is_no_hadoop(environment, tmp_path):
    (tmp_path / "hadoop/bin/yarn").write_text("#!/bin/sh\necho 'yarn run'; echo 'no package.json' >&2; exit 1")
    with pytest.raises(AutoscalerError, match=r"no package\.json.*set HADOOP_HOME"):
        find_installation(environment)


@pytest.mark.parametrize("tags", ["etl, nightly,", ["etl", "nightly"]])
def test_tags_are_a_list_or_text(tags):
    assert read_manager({"kind": "yarn", "tags": tags}).backend.options == {"tags": ["etl", "nightly"]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"tags": ["é"]}, "not ASCII"), ({"tags": 3}, "list of tags"), ({"keytab": "/etl.keytab"}, "go together")],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(InvalidInput, match=message):
        make_driver(read_manager({"kind": "yarn", **keys}).backend.options)
