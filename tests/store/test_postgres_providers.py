"""URLs as providers hand them out, against a real server with TLS, and a real PgBouncer."""

import itertools
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ferrule.errors import StoreError
from ferrule.store import store_for
from ferrule.store.postgres.url import connection_options
from ferrule.testing import StoreContract
from ferrule.testing.contract.base import create
from tests.support import needs
from tests.support.postgres import PASSWORD, cluster_or_skip

pytestmark = pytest.mark.anyio


def certify(path):
    """Write a certificate for localhost, which is its own authority. Return its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    pem = serialization.Encoding.PEM
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


@pytest.fixture(scope="module")
def postgres():
    with cluster_or_skip() as running:
        secret = running.data / "server.key"
        secret.write_bytes(certify(running.data / "server.crt"))
        secret.chmod(0o600)
        shutil.chown(secret, running.data.stat().st_uid)
        running.sql("CREATE ROLE trusted LOGIN; ALTER SYSTEM SET ssl = on")
        # As on Supabase, which rounds the floats that it prints.
        running.sql("ALTER SYSTEM SET extra_float_digits = 0")
        rules = running.data / "pg_hba.conf"
        rules.write_text(f"host all trusted 127.0.0.1/32 trust\n{rules.read_text()}")
        running.crash()
        running.start()
        yield running


@pytest.fixture
def open_url(postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(postgres.data / "server.crt"))

    async def encrypted(options, user="ferrule", host="localhost"):
        options = options.format(authority=postgres.data / "server.crt")
        store = store_for(f"postgres://{user}:{PASSWORD}@{host}:{postgres.port}/postgres{options}", "desk")
        try:
            await store.open()
            await create(store, "t")
            ours = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'ferrule'"
            return postgres.sql(f"SELECT bool_and(ssl) FROM {ours}") == "t"
        finally:
            await store.close()

    return encrypted


@pytest.mark.parametrize(
    "options",
    [
        "",
        "?sslmode=require&channel_binding=require",
        "?sslmode=require&connect_timeout=15&options=-c%20search_path%3Dpublic",
        "?sslmode=require&supa=base-pooler.x&pgbouncer=true",
        "?sslmode=require&keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=5",
        "?sslmode=verify-full&sslrootcert={authority}&target_session_attrs=read-write",
        "?sslmode=verify-full&sslrootcert=system",
        "?sslmode=verify-full",
        "?sslrootcert=system",
        "?ssl=true",
    ],
)
async def test_a_providers_url_works_as_pasted(open_url, options):
    assert await open_url(options)


@pytest.mark.parametrize("mode", ["", "&sslmode=require", "&sslmode=verify-ca", "&sslmode=verify-full"])
async def test_the_systems_authorities_come_with_a_check_of_the_host(open_url, mode):
    with pytest.raises(StoreError, match="does not match host name"):
        await open_url(f"?sslrootcert=system{mode}", host="127.0.0.1")


@pytest.mark.parametrize("options", ["?sslrootcert=system", "?sslmode=verify-full"])
async def test_a_certificate_that_the_system_does_not_trust_is_refused(
    open_url, monkeypatch, tmp_path, options
):
    certify(tmp_path / "other.crt")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.crt"))
    with pytest.raises(StoreError, match="certificate verify failed"):
        await open_url(options)


@pytest.mark.parametrize(
    "options",
    [
        "?sslmode=verify-full&sslrootcert={authority}&ssl=true",
        "?sslmode=verify-full&sslrootcert={authority}&sslmode=require",
        "?application_name=shop#2&sslmode=verify-full&sslrootcert={authority}",
    ],
)
async def test_no_other_option_weakens_the_mode(open_url, options):
    with pytest.raises(StoreError, match="does not match host name"):
        await open_url(options, host="127.0.0.1")


async def test_a_root_certificate_with_no_mode_is_verified(open_url, tmp_path):
    certify(tmp_path / "other.crt")
    with pytest.raises(StoreError, match="certificate verify failed"):
        await open_url(f"?sslrootcert={tmp_path / 'other.crt'}")
    assert await open_url("?sslrootcert={authority}")


async def test_a_server_that_does_not_bind_the_channel_is_refused(open_url):
    with pytest.raises(StoreError, match="channel binding required"):
        await open_url("?sslmode=require&channel_binding=require", user="trusted")


def test_options_reach_libpq_as_written():
    options = connection_options("postgresql://a%40b:p%2F@h/d?connect_timeout=15&options=endpoint%3Dep-1")
    expected = {"user": "a@b", "password": "p/", "connect_timeout": "15", "options": "endpoint=ep-1"}
    assert expected.items() <= options.items()


@pytest.fixture(scope="module")
def pooled(postgres):
    with postgres.pooler(needs.program("pgbouncer")) as url:
        yield url, itertools.count()


class TestThroughPgBouncerInTransactionMode(StoreContract):
    @pytest.fixture
    def make_store(self, pooled):
        url, numbers = pooled
        name = f"pooled {next(numbers)}"
        return lambda: store_for(url, name)
