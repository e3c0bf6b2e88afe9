"""Which signals ask a run to end, and which count as asking twice."""

import signal

import pytest

from repertory.driver import signals
from repertory.driver.signals import SignalWatch


@pytest.mark.parametrize(("name", "requests"), [("SIGUSR1", 2), ("SIGUSR2", 2), ("SIGXCPU", 1)])
def test_a_schedulers_warning_is_noted_but_not_the_kernels_repeat(monkeypatch, name, requests):
    monkeypatch.setattr(signals, "ECHO_S", 0)
    number, watch = signal.Signals[name], SignalWatch()
    with watch.watching():
        signal.raise_signal(number)
        signal.raise_signal(number)
    assert (watch.received, signal.getsignal(number)) == ([number] * requests, signal.SIG_DFL)


def test_a_program_keeps_a_warning_that_it_handles_itself(request):
    own, watch = [], SignalWatch()
    previous = signal.signal(signal.SIGUSR2, lambda number, frame: own.append(number))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, previous))
    with watch.watching():
        signal.raise_signal(signal.SIGUSR2)
    assert (own, watch.received) == ([signal.SIGUSR2], [])
