from queue import SimpleQueue
from threading import Event

import pytest

from reprefix.chat.sampling import Sampling
from reprefix.engine.job import Failed, Finished, Job, Lease, Started
from reprefix.engine.options import EngineOptions
from reprefix.engine.worker import Worker
from reprefix.errors import InvalidInputError, LeaseRefusedError, OverloadedError, PromptTooLongError
from tests.engine.tiny import Rig, prompt

ENDLESS = Job(tokens=prompt(10), sampling=Sampling(ignore_eos=True))


@pytest.fixture
def worker(tiny):
    worker = Worker(EngineOptions(str(tiny()), cache_memory=1 << 20, max_waiting=3))
    yield worker
    worker.close()


def events_of(worker, job):
    queue = SimpleQueue()
    worker.submit(job, queue.put)
    events = [queue.get(timeout=60)]
    while not isinstance(events[-1], Finished | Failed):
        events.append(queue.get(timeout=60))
    return events


def stall(worker):
    """Hold the engine's thread inside an endless job's first event, until the result's event is set."""
    events, stalled, resume = [], Event(), Event()
    cancel = worker.submit(ENDLESS, lambda event: (events.append(event), stalled.set(), resume.wait(60)))
    assert stalled.wait(60)
    return events, cancel, resume


def test_zero_tokens_only_warms(worker):
    lease = Lease(100, 300)
    warm = Job(tokens=prompt(100), sampling=Sampling(max_tokens=0), leases=(lease,))
    assert events_of(worker, warm) == [Started(100, 0, (lease,)), Finished(0, "length", 0)]
    assert events_of(worker, Job(tokens=prompt(120), sampling=Sampling(max_tokens=1)))[0].cached_tokens == 100


def test_a_reply_ends_with_the_context(worker):
    job = Job(tokens=prompt(1020), sampling=Sampling(max_tokens=50, ignore_eos=True))
    assert events_of(worker, job)[-1] == Finished(0, "length", 4)


def test_a_cancelled_job_runs_no_further_step(worker):
    events, cancel, resume = stall(worker)
    cancel()
    cancel()
    resume.set()
    events_of(worker, Job(tokens=prompt(5), sampling=Sampling(max_tokens=5)))
    assert len(events) == 2
    assert worker.stats().running == 0


def test_a_full_queue_refuses_and_closing_fails_what_is_open(worker):
    events, _, resume = stall(worker)
    for _ in range(3):
        worker.submit(ENDLESS, events.append)
    with pytest.raises(OverloadedError, match="queue is full"):
        worker.submit(ENDLESS, events.append)
    worker._stop_taking_jobs()
    resume.set()
    worker.close()
    assert sum(isinstance(event, Failed) for event in events) == 4
    with pytest.raises(OverloadedError, match="stopped"):
        worker.submit(ENDLESS, events.append)


def test_a_named_cache_that_does_not_fit_fails_its_job(worker):
    [failed] = events_of(worker, Job(tokens=prompt(1000), leases=(Lease(1000, 60, "manual"),)))
    assert isinstance(failed.error, LeaseRefusedError)


@pytest.mark.parametrize(
    ("tokens", "error", "reason"),
    [
        ((), InvalidInputError, "empty"),
        ((1, 9999), InvalidInputError, "token ids"),
        ((-1,), InvalidInputError, "token ids"),
        (prompt(1024), PromptTooLongError, "context holds 1024"),
        (prompt(300), PromptTooLongError, "cache memory holds 256"),
    ],
)
def test_a_job_that_can_never_run_is_refused_at_once(tiny, tokens, error, reason):
    with pytest.raises(error, match=reason):
        Rig(tiny(), pages=4).add(tokens)


def test_a_failed_step_fails_its_jobs_and_caches_nothing(tiny, monkeypatch):
    rig, error = Rig(tiny()), MemoryError()

    def fail(batch):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(rig.core.backend, "logits", fail)
        assert rig.events[rig.run(prompt(100))] == [Failed(error)]
    assert rig.core.stats().pages_used == 0
    assert rig.cached(rig.run(prompt(100))) == 0
