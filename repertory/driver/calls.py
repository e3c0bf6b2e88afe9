"""Typed calls to workers, and their deadlines.

A call is written as a lambda on the role's class. The driver never imports that class, since it
would bring torch: the lambda is run on a stand-in, which notes the method and its arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from repertory.config.sections import ActorsSection
from repertory.roles.messages import HEARTBEAT_EVERY_S, LEAVE_WAIT_S

# How long a heartbeat may take to reach the driver.
_HEARTBEAT_DELAY_S = 1.0
# With one order waiting behind the one it works on, a worker never idles for the driver.
ORDERS_IN_FLIGHT = 2


class Invocation(NamedTuple):
    """A method's name and its arguments, as a backend sends them."""

    method: str
    args: tuple[Any, ...]


class _StandIn:
    def __getattr__(self, method: str) -> Callable[..., Invocation]:
        return lambda *args: Invocation(method, args)

    def __call__(self, *args: Any) -> Invocation:
        return Invocation("__init__", args)


def recorded(request: Callable[[Any], object]) -> Invocation:
    """`request` makes one call, with positional arguments, and returns its result."""
    invocation = request(_StandIn())
    assert isinstance(invocation, Invocation)
    return invocation


class Deadline(NamedTuple):
    """How long a worker may be silent in a call, and the setting that says so."""

    limit_s: float
    setting: str = ""
    # For the work that comes before the step which is being timed.
    allowance_s: float = 0.0

    def __str__(self) -> str:
        return f"{self.limit_s:g} s" + (f" ({self.setting})" if self.setting else "")

    def is_missed(self, silent_s: float) -> bool:
        return silent_s > self.limit_s + self.allowance_s


LEAVING = Deadline(2 * LEAVE_WAIT_S)


def step_deadline(settings: ActorsSection, turn_s: float = 0.0) -> Deadline:
    """For a turn of any length, in which each step of one environment, or update, has a limit."""
    allowance_s = max(turn_s, HEARTBEAT_EVERY_S + _HEARTBEAT_DELAY_S)
    return Deadline(settings.step_timeout_s, "actors.step_timeout_s", allowance_s)
