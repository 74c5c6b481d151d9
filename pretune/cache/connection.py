"""From a URL to a Redis client, or to Celery's settings for the same server."""

from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from pretune.cache.address import Address, host_and_port, parse_url, redact

__all__ = ["broker_settings", "connect", "redact"]


def connect(url: str, timeout_s: float = 5.0) -> redis.Redis:
    """A client that connects on first use, returns bytes, and raises `redis.RedisError` without retrying."""
    address = parse_url(url)
    common = {"socket_timeout": timeout_s, "protocol": 2, "retry": Retry(NoBackoff(), 0), "driver_info": None}
    login: dict[str, Any] = {"db": address.db, "username": address.username, "password": address.password, **common}
    if address.socket_path:
        return redis.Redis(unix_socket_path=address.socket_path, **login)
    login |= _tcp(address, timeout_s)
    if address.master:
        sentinel = redis.Sentinel(address.hosts, sentinel_kwargs=_sentinel_login(address, timeout_s), **login)
        master: redis.Redis = sentinel.master_for(address.master)
        return master
    return redis.Redis(*address.hosts[0], **login)


def broker_settings(url: str, timeout_s: float = 5.0) -> dict[str, Any]:
    """Celery's broker_url, broker_use_ssl and broker_transport_options. They hold passwords: do not log them."""
    address = parse_url(url)
    username, password = (quote(part or "", safe="") for part in (address.username, address.password))
    login = f"{username}:{password}@" if username or password else ""
    options: dict[str, Any] = {}
    if address.socket_path:
        broker_url = f"redis+socket://{login}{quote(address.socket_path)}?virtual_host={address.db}"
    else:
        scheme = "sentinel" if address.master else "redis" + "s" * address.tls
        broker_url = ";".join(f"{scheme}://{login}{host_and_port(host)}/{address.db}" for host in address.hosts)
    if address.master:
        options = {"master_name": address.master, "sentinel_kwargs": _sentinel_login(address, timeout_s)}
    return {"broker_url": broker_url, "broker_use_ssl": _tls(address) or False, "broker_transport_options": options}


def _tls(address: Address) -> dict[str, Any]:
    if not address.tls:
        return {}
    files = {"ssl_ca_certs": address.ca_file, "ssl_certfile": address.cert_file, "ssl_keyfile": address.key_file}
    return {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **files}


def _tcp(address: Address, timeout_s: float) -> dict[str, Any]:
    timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    return timeouts | ({"ssl": True, **_tls(address)} if address.tls else {})


def _sentinel_login(address: Address, timeout_s: float) -> dict[str, Any]:
    # A silent sentinel is passed over quickly, since the next one knows as much.
    return {"password": address.sentinel_password, "protocol": 2, **_tcp(address, min(timeout_s, 1.0))}
