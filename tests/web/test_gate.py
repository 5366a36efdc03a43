import pytest
from aiohttp.test_utils import make_mocked_request

from reprefix.web.gate import ANONYMOUS, Gate
from reprefix.web.statuses import RefusedError


def call(path="/", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return make_mocked_request("POST", path, {"host": "127.0.0.1:8000"} | named)


def refusal(gate, request):
    with pytest.raises(RefusedError) as caught:
        gate.admit(request)
    return caught.value.status


@pytest.mark.parametrize("keys", [(), ("k1", "k2")])
def test_a_key_is_one_tenant_in_every_vendors_header(keys):
    gate = Gate("127.0.0.1", keys)
    ways = [
        call(authorization="Bearer k1"),
        call(authorization="bearer  k1"),
        call(x_api_key="k1"),
        call(x_api_key="k1", authorization="Bearer k1"),
        call(x_goog_api_key="k1"),
        call(api_key="k1"),
        call("/?key=k1"),
    ]
    [tenant] = {gate.admit(request) for request in ways}
    assert tenant != gate.admit(call(x_api_key="k2"))


def test_tenant_ids_never_change():
    # They name what is stored on disk.
    assert Gate("::1").admit(call(x_api_key="k1")) == "76fdb5c5c791511e0e383ef1"


def test_a_shared_placeholder_does_not_merge_tenants():
    gate = Gate("127.0.0.1")
    first, second = (gate.admit(call(x_api_key="none", authorization=f"Bearer {key}")) for key in "ab")
    assert first != second


def test_configured_keys_are_required():
    gate = Gate("0.0.0.0", ["k1"])
    assert refusal(gate, call()) == refusal(gate, call(x_api_key="k2")) == 401
    assert (
        gate.admit(call(x_api_key="k1", host="models.example", origin="https://app.example")) in gate.tenants
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:9000"},
        {"origin": "null"},
        {"sec_fetch_site": "cross-site"},
        {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"},
        {"host": "127.0.0.1.example"},
    ],
)
def test_foreign_pages_cannot_drive_a_keyless_server(headers):
    assert refusal(Gate("127.0.0.1"), call(**headers)) == 403


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "[::1]", "127.0.0.1"])
def test_local_names_are_admitted(host):
    assert Gate("localhost").admit(call(host=host, origin=f"http://{host}")) == ANONYMOUS


def test_only_a_local_monitor_needs_no_key():
    Gate("127.0.0.1", ["k1"]).admit_monitor(call())
    Gate("0.0.0.0", ["k1"]).admit_monitor(call(x_api_key="k1"))
    for host, request in (("0.0.0.0", call()), ("127.0.0.1", call(host="models.example"))):
        with pytest.raises(RefusedError):
            Gate(host, ["k1"]).admit_monitor(request)
