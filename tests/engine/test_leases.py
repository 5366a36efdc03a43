import pytest

from reprefix.engine.cache import Namespace
from reprefix.engine.job import EVERYONE, Lease
from reprefix.errors import LeaseRefusedError
from tests.engine.bookkeeping import Books

PROMPT = [1] * 200


def leased(books, tokens=PROMPT, tenant="", ttl_s=300, name=None):
    books.run(tokens, tenant)
    return books.leases.grant(Namespace(tenant), tokens, Lease(len(tokens), ttl_s, name))


def after_a_flood(books, tenant=""):
    for token in range(100, 110):
        books.run([token] * 200, "flood")
    return books.cache.reusable(Namespace(tenant), [*PROMPT, 0])


def test_a_lease_outlives_a_flood_until_it_expires():
    books = Books(pages=12)
    assert leased(books)
    books.now = 299
    assert after_a_flood(books) == 200
    books.now = 300
    assert after_a_flood(books) == 0


@pytest.mark.parametrize(("name", "kept"), [(None, 200), ("named", 0)])
def test_a_hit_renews_only_an_unnamed_lease(name, kept):
    books = Books(pages=12)
    leased(books, name=name)
    books.now = 200
    books.leases.hit(Namespace(), [*PROMPT, 5])
    books.now = 400
    assert after_a_flood(books) == kept


def test_only_its_tenant_can_end_a_named_lease():
    books = Books(pages=12)
    leased(books, tenant="a", name="manual")
    books.leases.renew("b", "manual", 0)
    assert after_a_flood(books, "a") == 200
    books.leases.renew("a", "manual", 0)
    assert after_a_flood(books, "a") == 0


def test_budgets_hold_for_each_tenant_and_overall():
    books = Books(pages=12)
    assert leased(books, tenant="a")
    assert not leased(books, [2] * 10, tenant="a")
    assert leased(books, tenant="b")
    assert not leased(books, [2] * 10, tenant="c")
    with pytest.raises(LeaseRefusedError, match="one key may keep 256 tokens"):
        leased(books, [2] * 10, tenant="a", name="manual")


def test_a_request_that_needs_leased_pages_takes_its_own_tenants_first():
    books = Books(pages=12)
    leased(books, tenant="a", ttl_s=10)
    leased(books, tenant="b")
    assert len(books.run([3] * 500, "b").tokens) == 501
    assert [grant.namespace.tenant for grant in books.leases] == ["a"]


def test_everyone_reads_the_operators_prefixes():
    books = Books(pages=12)
    leased(books, tenant=EVERYONE)
    assert after_a_flood(books, "anyone") == 200
