"""The settings as keyword arguments, for type checkers."""

from collections.abc import Sequence
from typing import TypedDict

from pydantic import SecretStr

from ferrule.settings.auth import Auth
from ferrule.settings.model import CacheScope, LogFormat, LogLevel, Transport
from ferrule.settings.sign_in import SignIn


class SettingsOptions(TypedDict, total=False):
    """The keywords of `App()`, `app.run()` and `app.replica()`. `None` means not given."""

    transport: Transport | None
    host: str | None
    port: int | None
    path: str | None
    protocol_era: str | None
    resource_uri: str | None
    allowed_hosts: str | Sequence[str] | None
    allowed_origins: str | Sequence[str] | None
    enable_cors: bool | None
    max_request_bytes: int | None
    max_concurrent_requests: int | None
    max_sessions: int | None
    session_timeout_ms: int | None
    shutdown_grace_seconds: float | None
    page_size: int | None
    cache_ttl_ms: int | None
    cache_scope: CacheScope | None
    ignored_arguments: str | Sequence[str] | None
    max_threads: int | None
    tool_search: bool | None
    search_model: str | None
    max_result_tokens: int | None
    max_inline_file_bytes: int | None
    max_file_bytes: int | None
    file_retention_seconds: float | None
    max_kept_bytes_per_caller: int | None
    store_url: str | SecretStr | None
    secret_keys: str | Sequence[str | SecretStr] | None
    lease_seconds: float | None
    hang_seconds: float | None
    request_state_ttl_seconds: float | None
    answer_timeout_seconds: float | None
    max_rounds: int | None
    max_steps: int | None
    max_result_bytes: int | None
    max_inline_wait_seconds: float | None
    signal_retention_seconds: float | None
    max_signals: int | None
    run_tasks: bool | None
    task_concurrency: int | None
    task_max_attempts: int | None
    max_tasks_per_caller: int | None
    max_tasks: int | None
    max_parked_tasks_per_caller: int | None
    max_parked_tasks: int | None
    task_retention_seconds: float | None
    task_input_timeout_seconds: float | None
    task_orphan_seconds: float | None
    task_wait_seconds: float | None
    task_poll_interval_ms: int | None
    subscription_max_streams: int | None
    subscription_keepalive_seconds: float | None
    subscription_max_topics: int | None
    log_level: LogLevel | None
    log_format: LogFormat | None
    auth: Auth | None
    sign_in: SignIn | None
