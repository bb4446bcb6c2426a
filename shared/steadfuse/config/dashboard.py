"""`[dashboard]`: the listening address and the users."""

import ipaddress
import os
from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from steadfuse.config.servers import ConfigPath, read_password
from steadfuse.errors import SteadfuseError
from steadfuse.validation import StrictModel

PASSWORD_VARIABLE = "STEADFUSE_DASHBOARD_PASSWORD"
DEFAULT_USER = "operator"
DEFAULT_PORT = 8080
MIN_PASSWORD_LENGTH = 8


class DashboardConfig(StrictModel):
    enabled: bool = True  # in `run` and `demo`
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int | None = Field(default=None, ge=0, le=65535)  # None: `DEFAULT_PORT`; 0: any free port
    users: dict[str, ConfigPath] = {}  # noqa: RUF012 - each name, with the file that holds its password
    guests: bool = False  # whether viewing needs no login; actions always need one
    cert_file: ConfigPath | None = None
    key_file: ConfigPath | None = None
    keep_megabytes: PositiveFloat = 500  # of the data around alarms

    @model_validator(mode="after")
    def _check_tls_and_users(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("a key_file needs its cert_file")
        if any(":" in name or not 1 <= len(name) <= 100 for name in self.users):
            raise ValueError("a user's name has 1 to 100 characters, and no colon")
        return self

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'https' if self.cert_file else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}/"

    def read_passwords(self) -> dict[str, str]:
        """Return the passwords by user name. An empty result disables the login, which is allowed only on loopback."""
        passwords = {DEFAULT_USER: os.environ[PASSWORD_VARIABLE]} if os.environ.get(PASSWORD_VARIABLE) else {}
        passwords |= {name: read_password(path) for name, path in self.users.items()}
        if short_password_users := [
            name for name, password in passwords.items() if len(password) < MIN_PASSWORD_LENGTH
        ]:
            raise SteadfuseError(
                f"the dashboard password of {short_password_users[0]} needs {MIN_PASSWORD_LENGTH} characters or more"
            )
        if not passwords and not self.is_loopback:
            raise SteadfuseError(
                f"a dashboard on {self.host} needs a login: "
                f"set {PASSWORD_VARIABLE}, or name users under [dashboard.users]"
            )
        return passwords
