"""The store for a fleet: any number of machines on one PostgreSQL database."""

from ferrule.store.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
