"""A connection that runs statements through libpq, which costs a third less than a cursor."""

from functools import cached_property
from typing import Any

import psycopg
from psycopg import abc, errors, generators, pq
from psycopg.adapt import PyFormat, Transformer

Rows = list[tuple[Any, ...]]


class DatabaseConnection(psycopg.AsyncConnection[tuple[Any, ...]]):
    """For one caller at a time, with `autocommit`."""

    async def fetch(self, statement: str, parameters: tuple[Any, ...] = ()) -> Rows:
        """With no parameters it may be several statements, and the rows are the first one's."""
        transformer, query = self._transformer, statement.encode()
        if parameters:
            values = transformer.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
            types, formats = transformer.types, transformer.formats
            self.pgconn.send_query_params(query, values, types, formats, pq.Format.BINARY)
            del values  # libpq has its own copy
        else:
            self.pgconn.send_query(query)
        results = await self.wait(generators.execute(self.pgconn))
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
        if not (count := results[0].ntuples):
            return []
        transformer.set_pgresult(results[0])
        try:
            return transformer.load_rows(0, count, tuple)
        finally:
            transformer.set_pgresult(None)  # which may be large

    @cached_property
    def _transformer(self) -> abc.Transformer:
        return Transformer(self)
