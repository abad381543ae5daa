"""CORS, and requests from pages of other sites."""

import pytest
from support.server import Server
from support.wire import SITE


def preflight(server, origin=SITE, method="POST", headers="content-type, authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return server.session.options(f"{server.url}/v1/messages", headers={"Origin": origin, **asked})


def test_a_preflight_needs_no_key_and_keeps_to_the_lists(guarded):
    allowed = preflight(guarded)
    assert allowed.status_code == 200
    assert {k[21:]: v for k, v in allowed.headers.items() if k.startswith("Access-Control-Allow-")} == {
        "Origin": SITE,
        "Credentials": "true",
        "Methods": "POST",
        "Headers": "content-type, authorization",
    }
    assert "--allowed-origins" in preflight(guarded, origin=f"{SITE}.other").text
    assert "--allowed-methods" in preflight(guarded, method="PUT").text
    assert "--allowed-headers" in preflight(guarded, headers="authorization,x-other").text


def test_replies_name_only_an_allowed_origin(guarded):
    ours, theirs = (guarded.get("/version", headers={"Origin": o}).headers for o in (SITE, "null"))
    assert (ours["Access-Control-Allow-Origin"], ours["Vary"]) == (SITE, "Origin")
    assert "Access-Control-Allow-Origin" not in theirs


def from_page(server, origin, **headers):
    """A preflight and a streamed request."""
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST", **headers}
    return [
        server.session.options(f"{server.url}/v1/messages", headers=asked),
        server.post(
            "/v1/completions", {"prompt": "\n", "stream": True}, headers={"Origin": origin, **headers}
        ),
    ]


@pytest.mark.parametrize(
    "origin",
    [SITE, "null", "", "http://localhost.example", "http://127.0.0.1.example", "http://localhost@example"],
)
def test_without_a_key_other_sites_are_refused(reciter, origin):
    plain = reciter.post("/tokenize", data="{}", headers={"Origin": origin, "Content-Type": "text/plain"})
    for response in (*from_page(reciter, origin), plain, reciter.get("/metrics", headers={"Origin": origin})):
        assert response.status_code == 403 and "--allowed-origins" in response.text
        assert "Access-Control-Allow-Origin" not in response.headers


def test_a_site_that_points_its_name_at_loopback_is_refused(reciter):
    host = f"chat.example:{reciter.port}"
    assert [response.status_code for response in from_page(reciter, f"http://{host}", Host=host)] == [
        403,
        403,
    ]


@pytest.mark.parametrize(
    ("origin", "headers"),
    [
        ("http://localhost:3000", {}),
        ("https://app.localhost", {}),
        ("http://127.0.0.2:5173", {}),
        ("http://[::1]:8080", {}),
        (SITE, {"Host": "chat.example"}),  # the server's own address, behind a proxy
        ("http://192.0.2.7:8000", {"Host": "192.0.2.7:8000"}),
    ],
)
def test_local_and_own_pages_need_no_listing(reciter, origin, headers):
    for response in from_page(reciter, origin, **headers):
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, "*")


@pytest.mark.parametrize(
    ("flags", "allowed", "other_status"),
    [
        (["--allowed-origins", SITE], SITE, 403),
        (["--allowed-origins", "*"], "*", 200),
        (["--api-key", "k"], "*", 200),
    ],
)
def test_a_listing_or_a_key_lets_a_site_in(tiny_model, flags, allowed, other_status):
    with Server(tiny_model, *flags) as server:
        for response in from_page(server, SITE, Authorization="Bearer k"):
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)
        assert (
            from_page(server, "https://other.example", Authorization="Bearer k")[1].status_code
            == other_status
        )
