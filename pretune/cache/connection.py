"""From a URL to a Redis client, or to Celery's settings for the same server."""

import queue
import ssl
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from pretune.cache.address import Address, host_and_port, parse_url


def connect(url: str, timeout_s: float = 5.0) -> redis.Redis:
    """A client that connects on first use, returns bytes, and raises `redis.RedisError` without retrying."""
    return client_for(parse_url(url), timeout_s)


def client_for(address: Address, timeout_s: float) -> redis.Redis:
    login: dict[str, Any] = {"db": address.db, "username": address.username, "password": address.password}
    login |= _transport(address, timeout_s) | {"retry": Retry(NoBackoff(), 0)}
    if address.socket_path:
        return redis.Redis(unix_socket_path=address.socket_path, **login)
    if not address.master:
        return _with_tls_context(redis.Redis(*address.hosts[0], **login), address)
    sentinels = _Sentinels(address.hosts, sentinel_kwargs=_sentinel_login(address, timeout_s), **login)
    for sentinel in sentinels.sentinels:
        _with_tls_context(sentinel, address)
    return _with_tls_context(sentinels.master_for(address.master), address)


def broker_settings(url: str) -> dict[str, Any]:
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
    if address.master:  # Celery asks them in turn, so it passes over a silent one quickly
        options = {"master_name": address.master, "sentinel_kwargs": _sentinel_login(address, timeout_s=1.0)}
    return {"broker_url": broker_url, "broker_use_ssl": _tls(address) or False, "broker_transport_options": options}


def _transport(address: Address, timeout_s: float) -> dict[str, Any]:
    options = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s, "protocol": 2, "driver_info": None}
    return options | ({"ssl": True, **_tls(address)} if address.tls else {})


def _sentinel_login(address: Address, timeout_s: float) -> dict[str, Any]:
    return {"password": address.sentinel_password, **_transport(address, timeout_s)}


class _Sentinels(redis.Sentinel):
    def discover_master(self, service_name: str) -> tuple[str, int]:
        """Ask all sentinels at once, so that a silent one delays nobody."""
        answers: queue.SimpleQueue[tuple[str, int] | Exception] = queue.SimpleQueue()

        def ask(sentinel: redis.Redis) -> None:
            try:
                with sentinel:
                    masters: Any = sentinel.sentinel_masters()
                state = masters.get(service_name)
                is_up = state and self.check_master_state(state, service_name)  # type: ignore[no-untyped-call]
                answers.put((state["ip"], state["port"]) if is_up else MasterNotFoundError("none is up by that name"))
            except Exception as error:
                answers.put(error)

        for sentinel in self.sentinels:
            threading.Thread(target=ask, args=(sentinel,), name="pretune-sentinel", daemon=True).start()
        for _ in self.sentinels:
            if not isinstance(answer := answers.get(), Exception):
                return answer
        raise MasterNotFoundError(f"no sentinel named a master: {answer}")


def _tls(address: Address) -> dict[str, Any]:
    if not address.tls:
        return {}
    files = {"ssl_ca_certs": address.ca_file, "ssl_certfile": address.cert_file, "ssl_keyfile": address.key_file}
    return {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **files}


def _with_tls_context(client: redis.Redis, address: Address) -> redis.Redis:
    """redis-py's own context would trust the system's authorities beside the one that the user named."""
    if address.tls:
        pool = client.connection_pool
        override = {"_build_ssl_context": lambda _: tls_context(address)}
        pool.connection_class = type("TlsConnection", (pool.connection_class,), override)
        if not pool.connection_kwargs.get("password"):
            pool.connection_kwargs["redis_connect_func"] = _greet
    return client


def _greet(connection: Any) -> None:
    """Until a reply has been read, redis-py takes TLS 1.3's session tickets for stray data, and gives up."""
    connection.on_connect()
    connection.send_command("PING")
    connection.read_response()


def tls_context(address: Address) -> ssl.SSLContext:
    """Loading certificates takes tens of milliseconds, so a context is kept until one of its files changes."""
    files = address.ca_file, address.cert_file, address.key_file
    return _load_context(*files, tuple(Path(file).stat().st_mtime_ns for file in files if file))


@lru_cache(8)
def _load_context(ca_file: str | None, cert_file: str | None, key_file: str | None, _: object) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_file)
    if cert_file:
        context.load_cert_chain(cert_file, key_file, password="")  # never prompts
    return context
