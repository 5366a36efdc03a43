import asyncio

import pytest

from reprefix.dispatch.holdback import HoldBack


class Call:
    """A request whose upstream answers when the test says so."""

    def __init__(self, hold, prefixes, writes=None):
        self.sent = False
        self.answer = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(hold, prefixes, prefixes if writes is None else writes))

    async def _run(self, hold, prefixes, writes):
        self.waited = await hold.wait(prefixes)
        with hold.lead(writes) as begun:
            self.sent = True
            if await self.answer:
                begun()
                await asyncio.Event().wait()  # the reply streams on


async def sent(*calls):
    for _ in range(10):
        await asyncio.sleep(0)
    return [call.sent for call in calls]


async def test_followers_leave_when_the_response_begins():
    hold = HoldBack(60)
    leader, follower = Call(hold, [b"a", b"a1"]), Call(hold, [b"a", b"a2"], [])
    stranger = Call(hold, [b"b"])
    assert await sent(leader, follower, stranger) == [True, False, True]
    leader.answer.set_result(True)
    assert await sent(follower) == [True]
    assert leader.waited == 0 < follower.waited


@pytest.mark.parametrize("end", [lambda call: call.answer.set_result(False), lambda call: call.task.cancel()])
async def test_a_leader_that_fails_or_leaves_frees_everyone(end):
    hold = HoldBack(60)
    leader, *followers = (Call(hold, [b"a"]) for _ in range(4))
    assert await sent(*followers) == [False] * 3
    end(leader)
    assert await sent(*followers) == [True] * 3


async def test_a_follower_may_lead_on_a_longer_prefix():
    hold = HoldBack(60)
    leader = Call(hold, [b"a"])
    second, third = (Call(hold, [b"a", b"ab"], [b"ab"]) for _ in range(2))
    await sent()
    leader.answer.set_result(True)
    assert await sent(second, third) == [True, False]
    second.answer.set_result(True)
    assert await sent(third) == [True]


async def test_a_follower_that_leaves_disturbs_nobody():
    hold = HoldBack(60)
    leader, quitter, follower = (Call(hold, [b"a"]) for _ in range(3))
    await sent()
    quitter.task.cancel()
    assert await sent(follower) == [False]
    leader.answer.set_result(True)
    assert await sent(follower) == [True]


@pytest.mark.parametrize("limit", [0, 0.01])
async def test_the_wait_has_a_limit(limit):
    hold = HoldBack(limit)
    with hold.lead([b"a"]):
        assert (await hold.wait([b"a"]) > 0) == (limit > 0)
