"""Simulated time: a queue of events, and background jobs that run as events."""

import heapq
import itertools
import math


class SimulatedClock:
    """`job_delay_s(name)` says how long a background job takes."""

    def __init__(self, job_delay_s):
        self.time = 0.0
        self.queues = []
        self.is_in_job = False
        self.job_delay_s = job_delay_s
        self.around_job = lambda name, job: job()
        self._events = []
        self._order = itertools.count()

    def now(self):
        return self.time

    def sleep(self, duration_s):
        # Any sleep may overrun, and this one skips the moments in which nothing happens.
        next_at = self._events[0][0] if self._events else math.inf
        self.run_until(max(self.time + duration_s, min(next_at, self.time + 0.1)))

    def jobs(self):
        self.queues.append(queue := SimulatedJobs(self))
        return queue

    def after(self, delay_s, event):
        heapq.heappush(self._events, (self.time + delay_s, next(self._order), event))

    def run_until(self, end, is_woken=lambda: False):
        while not is_woken():
            if not self._events or self._events[0][0] > end:
                self.time = end
                return
            self.time, _, event = heapq.heappop(self._events)
            event()

    def freeze(self, duration_s):
        """Time passes, and nothing at all happens in it."""
        self.time += duration_s
        self._events = [(at + duration_s, *rest) for at, *rest in self._events]


class SimulatedJobs:
    def __init__(self, clock):
        self._clock = clock
        self._error = None
        self.waiting = {}
        self.current = None

    @property
    def is_idle(self):
        return self.current is None

    def submit(self, name, job):
        self.waiting[name] = job
        if self.is_idle:
            self._begin_next()

    def check(self):
        if error := self._error:
            self._error = None
            raise error

    def _begin_next(self):
        self.current = name = next(iter(self.waiting), None)
        if name:
            job = self.waiting.pop(name)
            self._clock.after(self._clock.job_delay_s(name), lambda: self._run(name, job))

    def _run(self, name, job):
        self._clock.is_in_job = True
        try:
            self._clock.around_job(name, job)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._clock.is_in_job = False
            self._begin_next()
