"""The scheduler's draft streams: calls in, steps between the scheduler's own, answers out.

All ranks run this on the same messages, so nothing here may read a clock or draw at random.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..draft_protocol import Drafted, Update, checksum, common_length
from . import ipc, stepping
from .forks import Forks
from .memory import Memory
from .passes import Passes
from .sliding_window import SlidingWindowMemory
from .streams import Job, Stream

READ_EVERY = 8  # draft steps that may go ahead of a prompt


@dataclass(slots=True)
class _Call:
    drafts: list[Drafted]
    steps: int
    unfinished: int = 1  # its jobs, and one until all of them are made


class Drafting:
    def __init__(self, scheduler: Any, answer: Callable[[ipc.DraftAnswer], None]) -> None:
        self._scheduler, self._answer = scheduler, answer
        self.memory = (SlidingWindowMemory if scheduler.is_hybrid_swa else Memory)(scheduler)
        self._passes = Passes(scheduler)
        self.forks = Forks(scheduler, self.memory, self._passes.limits.rows)
        self._streams: dict[str, Stream] = {}  # least recently used first
        self._jobs: dict[Stream, Job] = {}
        self._calls: dict[int, _Call] = {}
        self._since_read = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def take(self, message: ipc.DraftCall) -> None:
        number, call, window = message.number, message.call, self.memory.window
        for name in call.close:
            if stream := self._streams.get(name):
                self._drop(stream)
        longest = max((u.keep + len(u.tokens) + u.count for u in call.updates), default=0)
        if longest > window:
            text = f"a context and its draft have {longest} tokens: the limit is {window}"
            self._answer(ipc.DraftAnswer(number=number, drafts=[], refusal=(400, "too_long", text)))
            return
        self._calls[number] = _Call([], call.steps)
        for update in call.updates:
            self._calls[number].drafts.append(self._update(number, update))
        self._count_down(number)

    def cancel(self, message: ipc.DraftCancel) -> None:
        for job in [job for job in self._jobs.values() if job.call == message.number]:
            self._finish(job)

    def tick(self, _: ipc.DraftTick) -> None:
        for stream in list(self._streams.values()):
            stream.idle_ticks = 0 if stream in self._jobs else stream.idle_ticks + 1
            if stream.idle_ticks > ipc.IDLE_TICKS:
                self._drop(stream)

    def drop_all(self) -> None:
        for stream in list(self._streams.values()):
            self._drop(stream)

    def step(self, streak: int) -> bool:
        """The `streak`th in a row. Returns whether another may follow before natives' turn."""
        self._start_jobs()
        started = [job for job in self._jobs.values() if job.started]
        few = self._passes.limits.unread
        reading = [job for job in started if job.stream.unread > few]
        ready = [each for job in started if job.stream.unread <= few for each in job.unfinished()]
        if ready and not (reading and self._since_read >= READ_EVERY):
            stepping.draft(self._passes, ready)
            self._since_read += 1
        elif reading:
            stepping.read(self._passes, reading)
            self._since_read = 0
            for job in reading:
                if job.draft.tokens:  # a call with the same context reads its last token again
                    self.memory.share(job.stream, job.stream.read - 1)
                elif job.stream.unread <= few:  # a draft pass will read the rest
                    self.memory.share(job.stream, job.stream.read)
        self.forks.start(started)
        for job in started:
            if not job.unfinished():
                self._finish(job)
        # A prompt's chunk takes as long as many steps, so it ends the streak.
        limit = min((call.steps for call in self._calls.values()), default=0)
        return self._since_read > 0 and streak < limit

    def make_room_for_natives(self) -> None:
        if self.memory.slots:
            needs = self.memory.native_needs()
            while self.memory.slots and not self.memory.has_free(*needs):
                if forked := next((job for job in self._jobs.values() if job.forks), None):
                    self._finish(forked)  # shorter drafts cost less than a stream's prefill
                else:
                    holders = (stream for stream in self._streams.values() if stream.req)
                    self._drop(self._parked() or next(holders))
                self._scheduler.running_batch.batch_is_full = False

    def _update(self, number: int, update: Update) -> Drafted:
        stream, keep = self._streams.get(update.stream), update.keep
        if stream and not keep and stream.salt != update.cache_salt:
            self._drop(stream)
            stream = None
        stream = stream or Stream(update.stream, update.cache_salt)
        if keep and (keep > len(stream.tokens) or checksum(stream.tokens, keep) != update.checksum):
            return Drafted(lost=True)
        if earlier := self._jobs.get(stream):
            self._finish(earlier)
        context = stream.tokens[:keep]
        context.extend(update.tokens)
        position = keep + common_length(stream.tokens[keep:], context[keep:])
        if not self.memory.can_rewrite(stream, min(position, len(context) - 1)):
            self.memory.release(stream)
        stream.roll_back(position, context)
        stream.idle_ticks = 0
        self._streams.pop(stream.name, None)
        self._streams[stream.name] = stream
        job = self._jobs[stream] = Job(number, stream, len(context) + update.count, update)
        self._calls[number].unfinished += 1
        return job.draft

    def _start_jobs(self) -> None:
        """A job with no room waits for the running ones. With none of those, it gets no draft."""
        if waiting := [job for job in self._jobs.values() if not job.started]:
            natives = self.memory.native_needs()
            running = len(self._jobs) - len(waiting)
            for job in sorted(waiting, key=lambda job: job.stream.req is None):
                stream = job.stream
                while not self.memory.fits(stream, job.end, natives) and (old := self._parked()):
                    self._drop(old)
                if self.memory.fits(stream, job.end, natives):
                    self.memory.reserve(stream, job.end)
                    job.started, job.draft.cached = True, stream.read
                    running += 1
                elif stream.req:  # its room may let the others through
                    self.memory.release(stream)
            if not running and not any(self.memory.fits(j.stream, j.end, natives) for j in waiting):
                for job in waiting:
                    self._drop(job.stream)

    def _parked(self) -> Stream | None:
        return next((stream for stream in self._streams.values() if stream not in self._jobs), None)

    def _drop(self, stream: Stream) -> None:
        if job := self._jobs.get(stream):
            self._finish(job)
        self._streams.pop(stream.name, None)
        self.memory.release(stream)

    def _finish(self, job: Job) -> None:
        del self._jobs[job.stream]
        self.forks.release(job)
        if job.stream.req is None:  # so the bounds on memory also bound the parked streams
            del self._streams[job.stream.name]
        self._count_down(job.call)

    def _count_down(self, number: int) -> None:
        call = self._calls[number]
        call.unfinished -= 1
        if not call.unfinished:
            del self._calls[number]
            rows = self.forks.max_rows
            self._answer(ipc.DraftAnswer(number=number, drafts=call.drafts, max_rows=rows))
