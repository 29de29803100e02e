"""Merges the texts of all requests into batches, and shares the model fairly among the requests."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from embedsmith.models.rows import blank_rows
from embedsmith.models.tokenizing import Encoded
from embedsmith.serve.backends import Backend


@dataclass(slots=True)
class _Job:
    texts: Sequence[Encoded]
    waiting: list[int]  # positions in `texts`, the longest text last
    unfinished: int
    result: np.ndarray
    future: Future[np.ndarray]


class Scheduler:
    """Self-clocked fair queuing by tokens: each request gets an equal share, whatever its size.

    So a new query goes into the next batch, and a bulk upload is slowed by queries but never stopped.
    Nothing waits for a batch to fill.
    """

    def __init__(self, backend: Backend, on_batch: Callable[[int], None] = lambda tokens: None) -> None:
        self._backend, self._on_batch = backend, on_batch
        self._turns: list[
            tuple[int, int, _Job]
        ] = []  # a heap, by the clock at which a job's next text is due
        self._clock, self._arrivals = 0, itertools.count()
        self._changed, self._closed = threading.Condition(), False
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(backend.workers)]
        for worker in self._workers:
            worker.start()

    def submit(self, texts: Sequence[Encoded]) -> Future[np.ndarray]:
        """A row for each of one or more texts. Cancelling the future drops those that have not started."""
        waiting = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))
        result = blank_rows(len(texts), self._backend.dimension, self._backend.by_token)
        job = _Job(texts, waiting, len(texts), result, Future())
        with self._changed:
            self._queue(job)
            self._changed.notify(len(texts))
        return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _queue(self, job: _Job) -> None:
        due = self._clock + len(job.texts[job.waiting[-1]].ids)
        heapq.heappush(self._turns, (due, next(self._arrivals), job))

    def _take(self) -> list[tuple[_Job, int]]:
        """The texts that are due, up to the token budget. A longer text goes alone."""
        batch: list[tuple[_Job, int]] = []
        room = self._backend.batch_tokens
        while self._turns:
            due, _, job = self._turns[0]
            if job.future.done():
                heapq.heappop(self._turns)
                continue
            room -= len(job.texts[job.waiting[-1]].ids)
            if batch and room < 0:
                break
            heapq.heappop(self._turns)
            self._clock = due
            batch.append((job, job.waiting.pop()))
            if job.waiting:
                self._queue(job)
        return batch

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._closed and not (batch := self._take()):
                    self._changed.wait()
                if self._closed:
                    return
            self._run(batch)
            batch.clear()

    def _run(self, batch: list[tuple[_Job, int]]) -> None:
        texts = [job.texts[index] for job, index in batch]
        try:
            rows = self._backend.run(texts)
        except Exception as error:
            if (
                len(batch) > 1
            ):  # so that one bad text, or a batch too large for memory, fails no other request
                for entry in batch:
                    self._run([entry])
            else:
                with suppress(InvalidStateError):
                    batch[0][0].future.set_exception(error)
            return
        self._on_batch(sum(len(text.ids) for text in texts))
        with self._changed:
            for (job, index), row in zip(batch, rows, strict=True):
                job.result[index] = row
                job.unfinished -= 1
                if not job.unfinished:
                    with suppress(InvalidStateError):
                        job.future.set_result(job.result)
