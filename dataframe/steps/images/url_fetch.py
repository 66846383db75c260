"""Fetches the URLs that `read_image` and `read_mask` are allowed to read, and passes other values through."""

from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext, LoopCursor, RowError
from feedframe.dataframe.execution.read_ahead import ObjectReadAhead
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import FileReadNode, Node, NodeKind, SchedulingHints, collect_dependencies
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys, RowOrder
from feedframe.dataframe.sources.bucket_directory import ListedUrlNode
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.ops.codecs.image_decoder import MAX_FILE_BYTES
from feedframe.ops.errors import InputError
from feedframe.ops.io.storage import Storage, StorageOptions
from feedframe.ops.io.url_allowlist import UrlAllowlist
from feedframe.ops.io.urls import is_url, redact_url
from feedframe.ops.runtime.thread_pool import CancellationToken
from feedframe.ops.validation import normalize_names

_FETCH_CHUNK_ROWS = 32
_PENDING_FETCHES_PER_THREAD = 4


class FetchedFile(bytes):
    url: str
    """For error messages. It has no credentials."""


def format_path(operation: str, row: int, pattern: str, value: Any) -> str:
    try:
        return pattern.format(value)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{redact_url(value)!r:.60} does not fit the pattern {redact_url(pattern)!r}"
        raise RowError(operation, row, cause) from error


def create_forbidden_url_error(operation: str, row: int, url: str) -> InputError:
    return InputError(
        f"{redact_url(url)} ({operation}, row {row}): a URL in a column is fetched only if it is under a prefix in "
        f"{operation}(allow_urls=) and has no '..' segment"
    )


def create_fetch_node(
    operation: str,
    plan: Plan,
    paths: Node,
    pattern: str | None,
    allow_urls: str | Iterable[str],
    storage_options: StorageOptions | None,
) -> Node | None:
    """Return a node of the values of `paths`, with each URL replaced by its content, or None if no URL is allowed."""
    dependencies = collect_dependencies([paths])
    listings = [node for node in dependencies if isinstance(node, ListedUrlNode)]
    prefixes = list(normalize_names(allow_urls))
    if pattern is not None and is_url(pattern):  # The caller wrote the part before the first field.
        if not is_url(directory := pattern.partition("{")[0].partition("?")[0].rpartition("/")[0]) and not prefixes:
            raise InputError(f"the host or bucket in pattern={redact_url(pattern)!r} has a field; pass allow_urls=")
        prefixes += filter(is_url, [directory])
    grants = [([node.directory], node.storage_options) for node in listings]
    if prefixes:
        grants.append((prefixes, listings[0].storage_options if listings else None))
    if not grants:
        return None
    allowlists = [UrlAllowlist(granted_prefixes) for granted_prefixes, _ in grants]
    storages = [
        Storage(options if storage_options is None else storage_options, allowlist)
        for (_, options), allowlist in zip(grants, allowlists, strict=True)
    ]
    source_order = plan.order
    while isinstance(source_order, DerivedOrder):
        source_order = source_order.parent
    # Computing a URL ahead would call a user's function twice for one row.
    is_predictable = not any(node.hints.calls_user_code or node.is_random for node in dependencies)
    fetcher = _UrlFetcher(operation, paths, pattern, storages, source_order if is_predictable else None)
    hints = SchedulingHints(max_chunk_rows=_FETCH_CHUNK_ROWS, buffers_blocks=True)
    return FileReadNode(NodeKind.COMPUTE, "fetch", fetcher.fetch_files, (paths,), pattern=pattern, hints=hints)


@dataclass(frozen=True, eq=False, repr=False)
class _UrlFetcher:
    operation: str
    paths: Node
    pattern: str | None
    storages: list[Storage]
    """A URL is fetched with the first one that allows it."""
    source_order: RowOrder | None
    """The order that indexes the rows of `paths`, or None to disable the read-ahead."""

    def fetch_files(self, chunk: Chunk, values: Values) -> Values:
        context, sources = chunk.context, self._format_sources(chunk, values)
        indices = [index for index, source in enumerate(sources) if is_url(source)]
        for index in indices:
            if self._find_storage(sources[index]) is None:
                raise create_forbidden_url_error(self.operation, int(chunk.rows[index]), sources[index])
        max_pending_count = _PENDING_FETCHES_PER_THREAD * self.storages[0].max_concurrency
        submit = partial(self._submit_fetch, context.token)
        read_ahead = context.get_or_compute(self, lambda: ObjectReadAhead(submit, max_pending_count))
        contents = [future.result() for future in read_ahead.claim_fetches([sources[index] for index in indices])]
        read_ahead.record_reads(contents)
        if context.cursor and self.source_order is not None:
            find_urls = partial(self._find_urls, context, context.cursor, self.source_order)
            read_ahead.fetch_upcoming(context.cursor, find_urls)
        for index, content in zip(indices, contents, strict=True):
            sources[index] = content
        return sources

    def _format_sources(self, chunk: Chunk, values: Values) -> list[Any]:
        if self.pattern is None:
            return to_rows(values)
        rows = zip(chunk.rows.tolist(), to_rows(values), strict=True)
        return [format_path(self.operation, row, self.pattern, value) for row, value in rows]

    def _find_storage(self, url: str) -> Storage | None:
        return next((storage for storage in self.storages if storage.is_allowed(url)), None)

    def _find_urls(
        self, context: ExecutionContext, cursor: LoopCursor, source_order: RowOrder, positions: range
    ) -> list[str]:
        keys = RowKeys.from_positions(np.arange(positions.start, positions.stop, positions.step), cursor.epoch)
        chunk = Chunk(context, keys.with_rows(cursor.order.find_source_rows(keys, source_order)))
        with suppress(InputError):  # The error is raised when its row is read.
            sources = self._format_sources(chunk, chunk[self.paths]) if len(chunk) else []
            return [source for source in sources if is_url(source) and self._find_storage(source)]
        return []

    def _submit_fetch(self, token: CancellationToken, url: str) -> Future[bytes]:
        storage = self._find_storage(url)
        assert storage is not None

        def fetch_file(url: str) -> bytes:
            token.raise_if_cancelled()
            file = FetchedFile(storage.read_object(url, MAX_FILE_BYTES)[1])
            file.url = redact_url(url)
            return file

        return storage.thread_pool.submit(fetch_file, url)
