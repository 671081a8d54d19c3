"""A store that several heads share, one active and the others standing by."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from cluster_mgr.head.store.job_logs import Execute
from cluster_mgr.head.store.schema import Store, StoreError

# "Leaselet" as a number: the advisory lock that keeps two new heads from migrating at once.
_MIGRATION_LOCK = int.from_bytes(b"Leaselet")
_SESSION_SETTINGS = (
    # Or a head that froze in a transaction would keep its successor from the leader's row.
    "SET idle_in_transaction_session_timeout = '2s'",
    "SET lock_timeout = '3s'",
    "SET synchronous_commit = on",
)


class PostgresStore(Store):
    is_shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:
            # Its message would quote the URL, and the password with it.
            raise StoreError("--store is not a valid PostgreSQL URL") from None
        self.name = f"postgresql://{parts.get('host', '')}:{parts.get('port', 5432)}/{parts.get('dbname', '')}"
        self._url = url
        self._connection: psycopg.Connection[Any] | None = None
        with self.transaction() as execute:
            execute("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
            listed = execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
            self.migrate(execute, {name for (name,) in listed})

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Execute]:
        try:
            connection = self._connection or self._connect()
            with connection.transaction():
                yield lambda statement, parameters=(): connection.execute(statement.replace("?", "%s"), parameters)
        except psycopg.Error as error:
            self.close()
            raise StoreError(f"cannot use the store {self.name}: {str(error).splitlines()[0]}") from None

    def _connect(self) -> psycopg.Connection[Any]:
        self._connection = psycopg.connect(self._url, autocommit=True, connect_timeout=3, tcp_user_timeout=4000)
        for setting in _SESSION_SETTINGS:
            self._connection.execute(setting)
        return self._connection
