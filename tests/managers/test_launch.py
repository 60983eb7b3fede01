from autoscaler.managers.launch import command_line, environment
from autoscaler.model.protocol import ContainerRequest, Launch


def request_for(launch: Launch) -> ContainerRequest:
    return ContainerRequest(id=7, launch=launch, index=3, attempt=2, memory_mb=100)


def test_sizes_come_from_the_grant_and_not_the_request() -> None:
    launch = Launch("etl", ("java", "-Xmx{heap_mb}m", "{memory_mb}/{memory_mb}"))
    assert command_line(request_for(launch), 1024) == ["java", "-Xmx819m", "1024/1024"]


def test_no_other_brace_is_touched() -> None:
    command = ("awk", "{print $1}", "{}", "{{x}}", "{memory}", "${HOME}", "{")
    assert command_line(request_for(Launch("etl", command)), 64) == list(command)


def test_the_heap_is_never_zero() -> None:
    assert command_line(request_for(Launch("etl", ("{heap_mb}",), heap_fraction=0.1)), 1) == ["1"]


def test_a_worker_is_told_who_it_is_whatever_its_profile_says() -> None:
    launch = Launch("etl", ("true",), env={"MODE": "fast", "AUTOSCALER_ATTEMPT": "9"}, worker_count=8)
    assert environment(request_for(launch), 128, "a") == {
        "MODE": "fast",
        "AUTOSCALER_PROFILE": "etl",
        "AUTOSCALER_WORKER_ID": "etl-3",
        "AUTOSCALER_WORKER_INDEX": "3",
        "AUTOSCALER_WORKER_COUNT": "8",
        "AUTOSCALER_ATTEMPT": "2",
        "AUTOSCALER_MEMORY_MB": "128",
        "AUTOSCALER_NODE": "a",
    }
