"""Authentication and authorisation of requests, with protection against cross-site requests and DNS rebinding."""

import hmac
import ipaddress
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web

from steadfuse_services.runtime.error_log import ErrorLog

SESSION_LIFETIME_S = 30 * 86400
MAX_LOGIN_FAILURES = 10
LOCKOUT_S = 60
MAX_TRACKED_ADDRESSES = 10_000


class Authenticator:
    def __init__(
        self, passwords: Mapping[str, str], is_guest_allowed: bool, secret: bytes, error_log: ErrorLog
    ) -> None:
        # Browsers share cookies among a host's ports, so each dashboard uses its own cookie name.
        self.cookie_name = f"steadfuse-{hmac.digest(secret, b'cookie', 'sha256').hex()[:8]}"
        self.error_log = error_log
        self.passwords = passwords
        self.is_guest_allowed = is_guest_allowed or not passwords
        self.secret = secret
        # Each value is the count of failed logins, and the monotonic time at which that count resets.
        self._failures_by_address: dict[str | None, tuple[int, float]] = {}

    def get_user(self, request: web.Request) -> str | None:
        """Return the user name from the session cookie or, for Prometheus and scripts, from basic authentication."""
        if self.passwords and (header := request.headers.get("Authorization", "")).lower().startswith("basic "):
            try:
                name, password, _ = BasicAuth.decode(header, "utf-8")
            except ValueError:
                return None
            return name if self.verify_password(request, name, password) else None
        token = request.cookies.get(self.cookie_name, "")
        expiry_text = token.partition(".")[0]
        if expiry_text.isascii() and expiry_text.isdigit() and len(expiry_text) < 12 and int(expiry_text) > time.time():
            for name in self.passwords:
                if _is_equal_constant_time(token, self.create_token(name, int(expiry_text))):
                    return name
        return None

    def verify_password(self, request: web.Request, name: str, password: str) -> bool:
        failure_count, reset_time_s = self._failures_by_address.get(request.remote, (0, 0))
        failure_count = failure_count if time.monotonic() < reset_time_s else 0
        if failure_count >= MAX_LOGIN_FAILURES:
            raise web.HTTPTooManyRequests(text=f"Too many wrong passwords. Wait for {LOCKOUT_S} s.")
        if _is_equal_constant_time(password, self.passwords.get(name, "")) and name in self.passwords:
            return True
        self.error_log.record_error("wrong password", f"refused a login from {request.remote}")
        if len(self._failures_by_address) >= MAX_TRACKED_ADDRESSES:
            del self._failures_by_address[next(iter(self._failures_by_address))]
        self._failures_by_address[request.remote] = failure_count + 1, time.monotonic() + LOCKOUT_S
        return False

    def create_token(self, name: str, expiry_s: int) -> str:
        """Return a session token for `name` that is valid until the Unix time `expiry_s` or a change of password."""
        signature = hmac.digest(self.secret, repr((name, expiry_s, self.passwords[name])).encode(), "sha256")
        return f"{expiry_s}.{signature.hex()}"

    def has_view_access(self, request: web.Request, user: str | None) -> bool:
        return user is not None or (self.is_guest_allowed and _is_host_local_or_ip(request))

    def has_action_access(self, request: web.Request, user: str | None) -> bool:
        return user is not None or (not self.passwords and _is_host_local_or_ip(request))


def is_cross_site(request: web.Request) -> bool:
    """Return whether a page of another site caused `request`. Browsers let no page set these headers."""
    if (site := request.headers.get("Sec-Fetch-Site")) is not None:
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


def _is_host_local_or_ip(request: web.Request) -> bool:
    """Return whether the Host header is `localhost` or an IP address, which DNS rebinding cannot produce."""
    try:
        name = urlsplit(f"//{request.host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _is_equal_constant_time(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode(errors="replace"))
