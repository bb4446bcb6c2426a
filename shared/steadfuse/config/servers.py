"""`[broker]` and `[redis]`: a server's address and credentials."""

import os
from pathlib import Path
from typing import Annotated, ClassVar
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, ValidationInfo, field_validator

from steadfuse.errors import SteadfuseError
from steadfuse.validation import StrictModel


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    return (info.context or Path.cwd()) / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]  # relative to the config file


def read_password(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise SteadfuseError(f"cannot read the password file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SteadfuseError(f"the password file {path} is not in UTF-8") from error


class ServerConfig(StrictModel):
    DEFAULT_PORTS: ClassVar[dict[str, int]]  # by URL scheme; 0 for a socket file
    PASSWORD_VARIABLE: ClassVar[str]  # the environment variable that holds the password if no file is named

    url: str | None = None  # None: start a server on loopback
    username: str | None = None
    password_file: ConfigPath | None = None
    ca_file: ConfigPath | None = None

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.username or parts.password:
                raise ValueError(
                    f"keep the login out of the URL: use username, and password_file or {cls.PASSWORD_VARIABLE}"
                )
            location = parts.hostname if cls.DEFAULT_PORTS.get(parts.scheme) else parts.path
            if parts.scheme not in cls.DEFAULT_PORTS or not location or parts.port == 0:
                forms = (
                    f"{scheme}://{'HOST[:PORT]' if port else '/PATH'}" for scheme, port in cls.DEFAULT_PORTS.items()
                )
                raise ValueError(f"write it as {' or '.join(forms)}")
        return url

    @property
    def _url_parts(self) -> SplitResult:
        return urlsplit(self.url or "")

    @property
    def address(self) -> tuple[str, int]:
        return self._url_parts.hostname or "", self._url_parts.port or self.DEFAULT_PORTS[self._url_parts.scheme]

    @property
    def is_encrypted(self) -> bool:
        return self._url_parts.scheme in ("mqtts", "rediss")

    def get_password(self) -> str | None:
        return read_password(self.password_file) if self.password_file else os.environ.get(self.PASSWORD_VARIABLE)


class BrokerConfig(ServerConfig):
    DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}  # noqa: RUF012
    PASSWORD_VARIABLE = "STEADFUSE_BROKER_PASSWORD"

    mqtt5: bool = True
    operator_login: str | None = None  # the only login that may write the plain `operator` and `setpoint` topics


class RedisConfig(ServerConfig):
    DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "unix": 0}  # noqa: RUF012
    PASSWORD_VARIABLE = "STEADFUSE_REDIS_PASSWORD"
