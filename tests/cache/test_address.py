import pytest
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st

from pretune import settings
from pretune.cache.address import Address, parse_url, redact
from pretune.cache.connection import connect
from pretune.schema.errors import BadInput


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("redis://cache", Address((("cache", 6379),))),
        (" REDIS://cache:7000/2/\n", Address((("cache", 7000),), db=2)),
        ("redis://[::1]:7000?db=3", Address((("::1", 7000),), db=3)),
        ("redis://:a%40b@cache/", Address((("cache", 6379),), password="a@b")),
        ("redis://me:a/b#c?d@e+f@cache", Address((("cache", 6379),), username="me", password="a/b#c?d@e+f")),
        ("rediss://cache?ssl_cert_reqs=CERT_REQUIRED", Address((("cache", 6379),), tls=True)),
        ("unix:///run/a%20b@c.sock?db=1", Address(socket_path="/run/a b@c.sock", db=1)),
        ("redis+socket://me:pw@/run/r.sock", Address(socket_path="/run/r.sock", username="me", password="pw")),
        ("sentinels://a,b:1/main/4", Address((("a", 26379), ("b", 1)), master="main", db=4, tls=True)),
    ],
)
def test_forms(url, address):
    assert parse_url(url) == address


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2@cache:6379", "not of the form"),
        ("http://:hunter2@cache", "not of the form"),
        ("redis://:hunter2", "no valid host"),
        ("redis://me:hunter2@", "no valid host"),
        ("redis://:hunter2@cache:99999", "no valid host"),
        ("redis://:hunter2@cache/hunter2", "database"),
        ("redis://cache?hunter2", "unknown option"),
        ("redis://cache?password=x@hunter2", "%40"),
        ("redis://cache?ssl_ca_certs=hunter2", "needs rediss"),
        ("rediss://:hunter2@cache?ssl_cert_reqs=none", "certificate checks"),
        ("redis://cache?password_file=hunter2", "PRETUNE_PASSWORD_FILE"),
        ("sentinel://:hunter2@a,b", "master's name"),
        ("unix://hunter2.sock", "absolute path"),
    ],
)
def test_a_bad_url_is_explained_and_never_quoted(url, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        parse_url(url)
    assert "hunter2" not in f"{caught.value} {redact(url)}"


def test_no_repr_shows_a_password(monkeypatch):
    monkeypatch.setenv("PRETUNE_SENTINEL_PASSWORD", "hunter2")
    for url in ("redis://me:hunter2@cache", "unix:///r.sock?password=hunter2", "sentinel://:hunter2@a/main"):
        config = settings.load(url)
        with connect(config.url) as client:  # which does not connect until it is used
            assert "hunter2" not in f"{config!r} {parse_url(config.url)!r} {redact(config.url)} {client!r}"


@pytest.mark.parametrize("url", ["redis://me@cache", "redis://cache?db=1", "unix:///r.sock", "sentinel://a/main?"])
def test_a_password_from_the_environment_is_taken_as_typed(monkeypatch, url):
    monkeypatch.setenv("PRETUNE_PASSWORD", "a b+c%41&d=@/#?é\n")
    assert parse_url(settings.load(url).url).password == "a b+c%41&d=@/#?é"


@pytest.mark.parametrize("content", [b"pw", b"pw\n", b"\xef\xbb\xbfpw\r\n"])
def test_a_password_file_as_editors_save_it(monkeypatch, tmp_path, content):
    (tmp_path / "pass word").write_bytes(content)
    monkeypatch.setenv("PRETUNE_PASSWORD_FILE", str(tmp_path / "pass word"))
    assert parse_url(settings.load("redis://cache").url).password == "pw"


def test_the_url_outranks_the_environment(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("own")
    monkeypatch.setenv("PRETUNE_PASSWORD", "other")
    for url in ("redis://:own@cache", "redis://cache?password=own", f"redis://cache?password_file={tmp_path}/file"):
        assert parse_url(settings.load(url).url).password == "own"


def test_a_loaded_url_can_be_loaded_again_by_a_child(monkeypatch):
    monkeypatch.setenv("PRETUNE_PASSWORD", "p@ss")
    url = settings.load("redis://cache").url
    assert parse_url(settings.load(url).url) == parse_url(url)


@budget(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(["redis://", "unix://", "sentinel://"]), st.text("ab1:/@?&=%,[].٣\0", max_size=20))
def test_any_text_is_an_address_or_bad_input(scheme, rest):
    shown = redact(scheme + rest)
    assert shown == "an invalid URL" or shown.startswith(scheme)
