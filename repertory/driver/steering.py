"""Steering: what the user has asked of a live run. Any thread asks, and the driver reads it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from repertory.config.layers import Layer, as_layer, merge
from repertory.config.live import changed_plan
from repertory.config.plan import Plan
from repertory.config.resolver import preview
from repertory.config.values import Request
from repertory.control.limits import StillStartingError
from repertory.driver.scaling import ScaleLimits
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError

logger = logging.getLogger(__name__)

# These can be checked before the task has been seen. A run may be waiting for the first.
_EARLY = {("actors", "count"), ("exploration", "multiplier")}


class Wanted(NamedTuple):
    """The plan with every change so far, and how many those are."""

    plan: Plan
    changes: int


class Steering:
    """Checks each change on the caller's thread, so that a bad one never reaches the run. The
    driver adopts the latest `wanted`, so no queue can grow."""

    def __init__(self, request: Request, limits: ScaleLimits) -> None:
        self.limits = limits
        self.stops, self.is_paused, self.is_ending = 0, False, False
        # The last that was asked for. It may be 0, which no config holds.
        self.actors: int | Literal["auto"] | None = None
        self.wanted: Wanted | None = None
        self._request = request
        self._early: Layer = {}
        self._saved_changes = 0
        self._news = threading.Condition()

    def open(self, plan: Plan, task: Task, machine: Machine) -> None:
        """Once training has begun."""
        with self._news:
            self._task, self._machine, self.wanted = task, machine, Wanted(plan, 0)
            try:
                self._apply(self._early)
            except InputError as error:
                logger.warning("A change from while the run was starting is left out: %s", error)

    def change(self, asked: dict[str, Any], wait_s: float = 0) -> None:
        """Takes settings by section. Waits at most `wait_s` for them to be saved."""
        if not any((layer := as_layer(asked)).values()):
            raise InputError("give at least one setting to change, as in algo.lr=1e-4")
        is_scaling, count = "count" in layer.get("actors", {}), layer.get("actors", {}).get("count")
        if is_off := type(count) is int and count == 0:
            del layer["actors"]["count"]
        with self._news:
            if self.is_ending:
                raise InputError("the run is ending. Resume it with --set")
            if is_off:
                self.limits.check(0)
            actors = self._apply(layer) if self.wanted else self._keep_for_later(layer)
            self.actors = 0 if is_off else actors if is_scaling else self.actors
            changes = self.wanted.changes if self.wanted else 0
            self._news.wait_for(lambda: self._saved_changes >= changes, wait_s)

    def note_saved(self, changes: int) -> None:
        with self._news:
            self._saved_changes = max(self._saved_changes, changes)
            self._news.notify_all()

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def stop(self) -> None:
        with self._news:
            self.stops += 1

    def _apply(self, layer: Layer) -> int | Literal["auto"]:
        """Returns the number of actors that then holds."""
        assert self.wanted
        plan, changes = self.wanted
        if any(layer.values()):
            plan = changed_plan(plan, layer, self._request, self._task, self._machine)
            self._check_count(layer, plan.actors.count)
            self.wanted = Wanted(plan, changes + 1)
        return plan.actors.count

    def _keep_for_later(self, layer: Layer) -> int | Literal["auto"]:
        if {(name, key) for name, own in layer.items() for key in own} - _EARLY:
            raise StillStartingError("the run is still starting, and cannot check this change yet")
        early = merge(self._early, layer)
        request = replace(self._request, given=merge(self._request.given, early))
        self._check_count(layer, count := preview(request)[0]["actors"].count)
        self._early = early
        return count

    def _check_count(self, layer: Layer, count: int | Literal["auto"]) -> None:
        if "count" in layer.get("actors", {}):
            self.limits.check(count)


class OwnChannel:
    """The callback's way to its own run."""

    def __init__(self, steering: Steering, status: Callable[[], dict[str, Any]]) -> None:
        self._steering = steering
        self.status, self.pause, self.stop = status, steering.pause, steering.stop

    def change(self, asked: Layer) -> None:
        """A callback is called for the last evaluation too, and need not know that it is."""
        if not self._steering.is_ending:
            self._steering.change(asked)
