"""The signals that ask a run to end, which may reach all of its processes at once."""

import signal

# From a service manager, and from a closed terminal.
_TERMINATIONS = signal.SIGTERM, signal.SIGHUP
# From a batch scheduler, before it kills a job.
_WARNINGS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
ENDING_SIGNALS = *_TERMINATIONS, *_WARNINGS


def signals_to_handle() -> list[signal.Signals]:
    """Not one that is ignored, as under nohup, nor a warning that has a handler already."""
    return [
        *(each for each in _TERMINATIONS if signal.getsignal(each) != signal.SIG_IGN),
        *(each for each in _WARNINGS if signal.getsignal(each) == signal.SIG_DFL),
    ]
