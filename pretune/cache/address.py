"""What a Redis URL says. No message here quotes the URL, since any part of a mistyped one may be a password."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from pretune.schema.errors import BadInput

_URL = re.compile(r"(rediss?|sentinels?|unix|redis\+socket)://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::(\d{1,5}))?", re.IGNORECASE | re.ASCII)
_FORMS = "redis://HOST:PORT/DB, rediss://HOST:PORT/DB, unix:///PATH or sentinel://HOST:PORT,HOST:PORT/MASTER/DB"
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("db", "password", "password_file", "sentinel_password", "ssl_cert_reqs", *_TLS_FILES)
_MAX_LENGTH = 16384


@dataclass(frozen=True)
class Address:
    hosts: tuple[tuple[str, int], ...] = ()  # the server, or the sentinels
    socket_path: str | None = None
    master: str | None = None  # the name that the sentinels know the server by
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    sentinel_password: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __str__(self) -> str:
        """The URL without credentials or options."""
        if self.socket_path:
            return f"unix://{self.socket_path}"
        scheme = ("sentinel" if self.master else "redis") + "s" * self.tls
        path = "".join(f"/{part}" for part in (self.master, self.db) if part)
        return f"{scheme}://{','.join(map(host_and_port, self.hosts))}{path}"


def host_and_port(endpoint: tuple[str, int]) -> str:
    host, port = endpoint
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def redact(url: str) -> str:
    """The URL as a log or message may show it."""
    try:
        return str(_parse(url)[0])
    except BadInput:
        return "an invalid URL"


def parse_url(url: str) -> Address:
    """Check the URL and the files that it names, and read the password file."""
    address, options = _parse(url)
    for option in _TLS_FILES:
        if option in options:
            _read(options[option], option)
    if "password_file" not in options or address.password:
        return address
    lines = _read(options["password_file"], "password_file").decode("utf-8-sig", "replace").splitlines()
    if not lines or not lines[0]:
        raise BadInput(f"the password file {options['password_file']} has nothing on its first line")
    return replace(address, password=lines[0])


def _parse(url: str) -> tuple[Address, dict[str, str]]:
    match = _URL.fullmatch(url.strip())
    if not match or len(url) > _MAX_LENGTH or not url.strip().isprintable():
        raise _bad(f"is not of the form {_FORMS}")
    scheme, rest = match[1].lower(), match[2]
    # Splitting at the last @ lets a password hold / ? # and @ as they are typed.
    credentials, _, rest = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if re.search(r"[?&]\w*password\w*=", credentials):
        raise _bad("has an @ in an option; write it as %40")
    username, _, password = map(unquote, credentials.partition(":"))
    place, _, query = rest.partition("?")
    tls = scheme in ("rediss", "sentinels")
    options = _options(query, tls)

    hosts: tuple[tuple[str, int], ...] = ()
    socket_path = master = None
    db = ""
    if scheme in ("unix", "redis+socket"):
        socket_path = unquote(place)
        if not socket_path.startswith("/") or not socket_path.isprintable():
            raise _bad("needs an absolute path, as in unix:///run/redis.sock")
    else:
        names, _, db = place.partition("/")
        if scheme.startswith("sentinel"):
            master, _, db = map(unquote, db.partition("/"))
            if not master:
                raise _bad("needs the master's name, as in sentinel://HOST:PORT,HOST:PORT/MASTER")
        hosts = tuple(_host(name, 26379 if master else 6379) for name in (names.split(",") if master else [names]))
    db = db.rstrip("/") or options.get("db", "0")
    if not re.fullmatch(r"[0-9]{1,5}", db):
        raise _bad("has a database that is not a number")
    address = Address(
        hosts,
        socket_path,
        master,
        int(db),
        username or None,
        password or options.get("password"),
        options.get("sentinel_password"),
        tls,
        *(options.get(option) for option in _TLS_FILES),
    )
    return address, options


def _options(query: str, tls: bool) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name not in _OPTIONS:
            raise _bad(f"has an unknown option; the options are {', '.join(_OPTIONS)}")
        if name.startswith("ssl_") and not tls:
            raise _bad(f"has {name}, which needs rediss:// or sentinels://")
        # The first source of a password wins, be it the password or its file.
        if value and not (name == "password" and "password_file" in options):
            options.setdefault(name, unquote(value))
    if options.get("ssl_cert_reqs", "required").lower() not in ("required", "cert_required"):
        raise _bad("turns off certificate checks, which pretune always makes; name your CA in PRETUNE_CA_FILE")
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise _bad("has ssl_keyfile without ssl_certfile")
    return options


def _host(text: str, default_port: int) -> tuple[str, int]:
    match = _HOST.fullmatch(text)
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise _bad(f"has no valid host and port; the forms are {_FORMS}")
    return match[1] or match[2], port


def _read(path: str, option: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_LENGTH)
    except (OSError, ValueError) as error:
        # The name is left out: a password is easily put where its file's name should be.
        variable = {"password_file": " (PRETUNE_PASSWORD_FILE)", "ssl_ca_certs": " (PRETUNE_CA_FILE)"}.get(option, "")
        reason = error.strerror if isinstance(error, OSError) else error
        raise BadInput(f"cannot read the file named by {option}{variable}: {reason}") from None


def _bad(reason: str) -> BadInput:
    return BadInput(f"the Redis URL {reason}")
