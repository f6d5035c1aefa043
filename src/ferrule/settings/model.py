"""Every setting, with its variable and its default."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from ferrule.settings.auth import Auth
from ferrule.settings.fields import Flag, Folded, Group, Split, Words, setting
from ferrule.settings.sign_in import SignIn

Era = Literal["auto", "modern", "legacy"]
EraSource = Literal["mcp_stateless", "env", "config", "default"]
Transport = Literal["stdio", "http", "dual"]
CacheScope = Literal["private", "public"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
LogFormat = Literal["plain", "json"]

MIB = 1024 * 1024
DAY = 86_400
COUNT = "a whole number above 0"
SECONDS = "a number of seconds above 0"


def _public_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username is not None or parts.fragment:
        raise ValueError("it has a user name or a fragment")
    if not parts.hostname or parts.port == 0:
        raise ValueError("it has no host to connect to")
    return url


# An empty host would mean every interface.
Host = Annotated[str, Field(pattern=r"\w|::"), AfterValidator(lambda host: host.strip(" []"))]
PublicUrl = Annotated[str, Field(pattern=r'^https?://[^\s"\\]+$'), AfterValidator(_public_url)]
UrlPath = Annotated[
    str, Field(pattern=r"^/[^\s?#{}]*$"), AfterValidator(lambda path: path.rstrip("/") or "/")
]


class Settings(Group):
    """The settings of one replica. Add a new one to `SettingsOptions` and docs/settings.md too."""

    transport: Annotated[Transport, Folded] = setting("stdio", "MCP_TRANSPORT_TYPE", "stdio, http or dual")
    host: Host = setting("127.0.0.1", "HOST", "an IP address or localhost")
    port: int = setting(3000, "PORT", "a port from 0 to 65535", ge=0, le=65535)
    path: UrlPath = setting("/mcp", "MCP_PATH", "a URL path that starts with /")
    protocol_era: Era = "auto"
    era_source: EraSource = "default"
    resource_uri: PublicUrl | None = setting(None, "RESOURCE_URI", "an http or https URL")
    allowed_hosts: Words = setting((), "MCP_ALLOWED_HOSTS", "host names, separated by commas")
    allowed_origins: Words = setting((), "MCP_ALLOWED_ORIGINS", "origins, separated by commas")
    enable_cors: Flag = setting(True, "ENABLE_CORS", "true or false")
    max_request_bytes: int = setting(4 * MIB, "MCP_MAX_REQUEST_BYTES", COUNT, gt=0)
    max_concurrent_requests: int = setting(1000, "MCP_MAX_CONCURRENT_REQUESTS", COUNT, gt=0)
    max_sessions: int = setting(10_000, "MCP_MAX_SESSIONS", COUNT, gt=0)
    session_timeout_ms: int = setting(1_800_000, "MCP_SESSION_TIMEOUT_MS", COUNT, gt=0)
    shutdown_grace_seconds: float = setting(10, "MCP_SHUTDOWN_GRACE_SECONDS", SECONDS, gt=0)

    page_size: int = setting(1000, "MCP_PAGE_SIZE", COUNT, gt=0)
    cache_ttl_ms: int = setting(0, "MCP_CACHE_TTL_MS", "a whole number, 0 or more", ge=0)
    cache_scope: Annotated[CacheScope, Folded] = setting("private", "MCP_CACHE_SCOPE", "private or public")
    ignored_arguments: Words = setting((), "MCP_IGNORED_ARGUMENTS", "names, separated by commas")
    max_threads: int = setting(200, "MCP_MAX_THREADS", COUNT, gt=0)
    tool_search: Flag = setting(False, "MCP_TOOL_SEARCH", "true or false")
    search_model: str | None = setting(None, "MCP_SEARCH_MODEL", "a model's name or folder")
    max_result_tokens: int = setting(0, "MCP_MAX_RESULT_TOKENS", "a whole number, or 0 for no budget", ge=0)
    max_inline_file_bytes: int = setting(MIB, "MCP_MAX_INLINE_FILE_BYTES", COUNT, gt=0)
    max_file_bytes: int = setting(256 * MIB, "MCP_MAX_FILE_BYTES", COUNT, gt=0)
    file_retention_seconds: float = setting(DAY, "MCP_FILE_RETENTION_SECONDS", SECONDS, gt=0)
    max_kept_bytes_per_caller: int = setting(10_240 * MIB, "MCP_MAX_KEPT_BYTES_PER_CALLER", COUNT, gt=0)

    store_url: SecretStr | None = setting(
        None, "MCP_STORE_URL", "sqlite:///PATH, postgresql://... or memory://"
    )
    secret_keys: Annotated[tuple[Annotated[SecretStr, Field(min_length=32)], ...], Split] = setting(
        (), "MCP_SECRET_KEYS", "keys of 32 characters or more, separated by commas"
    )
    lease_seconds: float = setting(10, "MCP_LEASE_SECONDS", SECONDS, gt=0)
    hang_seconds: float = setting(600, "MCP_HANG_SECONDS", SECONDS, gt=0)
    request_state_ttl_seconds: float = setting(3600, "MCP_REQUEST_STATE_TTL_SECONDS", SECONDS, gt=0)
    answer_timeout_seconds: float = setting(600, "MCP_ANSWER_TIMEOUT_SECONDS", SECONDS, gt=0)
    max_rounds: int = setting(100, "MCP_MAX_ROUNDS", COUNT, gt=0)
    max_steps: int = setting(100_000, "MCP_MAX_STEPS", COUNT, gt=0)
    max_result_bytes: int = setting(16 * MIB, "MCP_MAX_RESULT_BYTES", COUNT, gt=0)
    max_inline_wait_seconds: float = setting(30, "MCP_MAX_INLINE_WAIT_SECONDS", SECONDS, gt=0)
    signal_retention_seconds: float = setting(30 * DAY, "MCP_SIGNAL_RETENTION_SECONDS", SECONDS, gt=0)
    max_signals: int = setting(5_000_000, "MCP_MAX_SIGNALS", COUNT, gt=0)

    run_tasks: Flag = setting(True, "MCP_RUN_TASKS", "true or false")
    task_concurrency: int = setting(100, "MCP_TASK_CONCURRENCY", COUNT, gt=0)
    task_max_attempts: int = setting(5, "MCP_TASK_MAX_ATTEMPTS", COUNT, gt=0)
    max_tasks_per_caller: int = setting(10_000, "MCP_MAX_TASKS_PER_CALLER", COUNT, gt=0)
    max_tasks: int = setting(100_000, "MCP_MAX_TASKS", COUNT, gt=0)
    max_parked_tasks_per_caller: int = setting(250_000, "MCP_MAX_PARKED_TASKS_PER_CALLER", COUNT, gt=0)
    max_parked_tasks: int = setting(1_000_000, "MCP_MAX_PARKED_TASKS", COUNT, gt=0)
    task_retention_seconds: float = setting(DAY, "MCP_TASK_RETENTION_SECONDS", SECONDS, gt=0)
    task_input_timeout_seconds: float = setting(7 * DAY, "MCP_TASK_INPUT_TIMEOUT_SECONDS", SECONDS, gt=0)
    task_orphan_seconds: float = setting(DAY, "MCP_TASK_ORPHAN_SECONDS", SECONDS, gt=0)
    task_wait_seconds: float = setting(50, "MCP_TASK_WAIT_SECONDS", SECONDS, gt=0)
    task_poll_interval_ms: int = setting(1000, "MCP_TASK_POLL_INTERVAL_MS", COUNT, gt=0)

    subscription_max_streams: int = setting(10_000, "MCP_SUBSCRIPTION_MAX_STREAMS", COUNT, gt=0)
    subscription_keepalive_seconds: float = setting(15, "MCP_SUBSCRIPTION_KEEPALIVE_SECONDS", SECONDS, gt=0)
    subscription_max_topics: int = setting(1000, "MCP_SUBSCRIPTION_MAX_TOPICS", COUNT, gt=0)

    log_level: Annotated[LogLevel, Folded] = setting(
        "info", "MCP_LOG_LEVEL", "debug, info, warning, error or critical"
    )
    log_format: Annotated[LogFormat, Folded] = setting("plain", "MCP_LOG_FORMAT", "plain or json")

    auth: Auth = Field(default_factory=Auth)
    sign_in: SignIn = Field(default_factory=SignIn)
