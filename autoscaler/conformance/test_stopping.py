"""Tests `stop_signal` and `stop_target`."""

from dataclasses import replace

import pytest

from autoscaler.conformance.application import refused
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import Capability, ExitStatus

# Like a shell or a JVM, it does not handle a signal that it inherits as ignored.
NAME_THE_SIGNAL = """
def leave(number, frame):
    os.write(1, signal.Signals(number).name.encode())
    sys.exit()

for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, leave)
print("started", flush=True)
time.sleep(3600)
"""

# A signal to the group is pending in the child by the time that the parent, which has handled it, closes the pipe.
WAIT_FOR_CHILD = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    print("started", flush=True)
    os.read(reader, 1)
    print("signalled" if signal.sigpending() else "undisturbed", flush=True)
    sys.exit()
signal.sigwait([signal.SIGTERM])
os.close(writer)
os.wait()
"""


@pytest.mark.usefixtures("needs_stop_signal")
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_container_is_stopped_with_its_own_signal(app, start_python, name):
    container = start_python(NAME_THE_SIGNAL, stop_signal=name)
    app.allocate(releases=[container])
    assert app.exit_of(container).status == ExitStatus.KILLED_BY_CONTROLLER
    assert app.output(container).split() == ["started", name]


@pytest.mark.usefixtures("needs_stop_target")
def test_the_main_process_alone_can_be_signalled(app, start_python):
    container = start_python(WAIT_FOR_CHILD, stop_target="main")
    app.allocate(releases=[container])
    assert app.exit_of(container).status == ExitStatus.KILLED_BY_CONTROLLER
    assert app.output(container).split() == ["started", "undisturbed"]


@pytest.mark.parametrize(
    ("capability", "change"),
    [
        (Capability.PRIVATE_TMP, {"private_tmp": True}),
        (Capability.STOP_SIGNAL, {"stop_signal": "SIGHUP"}),
        (Capability.STOP_TARGET, {"stop_target": "main"}),
    ],
    ids=["private_tmp", "stop_signal", "stop_target"],
)
def test_a_way_to_end_is_accepted_or_refused_by_name(app, capability, change):
    request = app.request()
    request = replace(request, launch=replace(request.launch, **change))
    if capability in app.info.capabilities:
        app.allocate(requests=[request])
        app.running(request.id)
    else:
        with refused(Reason.UNSUPPORTED, capability.value):
            app.allocate(requests=[request])
