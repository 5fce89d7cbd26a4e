"""The tables. A change here needs a migration in ``alembic/versions``."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData()


@lru_cache(maxsize=1024)
def name_hash(name: str) -> int:
    """Indexes hold this in place of a name, because Postgres cannot index our longest names."""
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)


def _key() -> Column[int]:
    return Column("key", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _owner(name: str, table: str, *, primary_key: bool = False) -> Column[int]:
    owner = ForeignKey(f"{table}.key", ondelete="CASCADE")
    return Column(name, BigInteger, owner, nullable=False, primary_key=primary_key)


def _required(kind: type[TypeEngine[Any]], *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: type[TypeEngine[Any]], *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


runs = Table(
    "runs",
    metadata,
    _key(),
    *_required(Text, "id", "project", "name", "status", "health"),
    *_optional(Text, "group_name"),
    *_required(Double, "started", "updated"),
    *_optional(BigInteger, "last_step", "profile_steps"),
    *_required(BigInteger, "revision"),
    *_required(Boolean, "archived"),
    # Workers are compared with each other when there are several, and `judged` is not `revision`.
    Column("workers", Integer, nullable=False, default=0),
    Column("judged", BigInteger, nullable=False, default=0),
    Column("fleet_health", Text, nullable=False, default="unchecked"),
    # The run has tails that are still to be folded.
    *_required(Boolean, "loose"),
    # A start report has arrived.
    *_required(Boolean, "announced"),
    # `search` is the case-folded id, name, tags and notes; `tags` and `config` are JSON.
    *_required(Text, "search", "tags", "notes", "config"),
    # The lowest rank that has reported. Readers get this worker unless they name one.
    Column("first_worker", Integer, nullable=False, server_default="0"),
    # `edited` is JSON: what users have changed by hand. `parent` is the id of a fork's parent.
    *_optional(Text, "edited", "parent"),
    # A fork shows its parent's data before `fork_step`, as that data was at `fork_time`.
    *_optional(BigInteger, "fork_step"),
    *_optional(Double, "fork_time"),
    *_optional(Boolean, "fork_found_parent"),
    # JSON: the projects that the fork's creator could read. NULL means all.
    *_optional(Text, "fork_projects"),
    # The fork holds a copy of what it inherits, so its parent is no longer read.
    *_optional(Boolean, "fork_copied"),
    # The parent was deleted. A later run with its id is not the parent.
    *_optional(Boolean, "fork_orphaned"),
    *_optional(Text, "owner"),
    Index("runs_by_parent", "parent"),
    Index("runs_by_id", "id", unique=True),
    Index("runs_by_start", "started"),
    Index("runs_by_loose", "loose"),
    Index("runs_by_workers", "workers"),
    sqlite_autoincrement=True,
)

# Tags and flattened config values, for filtering and sorting.
run_fields = Table(
    "run_fields",
    metadata,
    _owner("run", "runs", primary_key=True),
    Column("name_hash", BigInteger, primary_key=True),
    *_optional(Double, "number"),
    *_required(Text, "text"),
    Index("run_fields_by_number", "name_hash", "number", "run", "text"),
)

deleted_runs = Table(
    "deleted_runs", metadata, Column("id", Text, primary_key=True), *_required(Double, "time")
)

# `born` is the time at which the stream began, by the server's clock.
streams = Table(
    "streams",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "next"),
    *_required(Double, "born"),
)

attempts = Table(
    "attempts",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(Integer, "worker"),
    *_required(Text, "id", "status", "health"),
    *_required(Boolean, "beside", "announced"),
    # `started` and `updated` are by the worker's clock, `seen` by the server's.
    *_required(Double, "started", "updated", "seen"),
    *_optional(BigInteger, "first_step", "last_step"),
    *_optional(Text, "traceback"),
    # `AttemptRow` explains the next five columns.
    Column("clock_offset", Double, nullable=False, server_default="0"),
    *_optional(Double, "position"),
    *_optional(Boolean, "found_earlier"),
    # `settings` is JSON: the name, project, group, tags and config that the attempt was given.
    *_optional(Text, "loops", "passed", "settings"),
    Index("attempts_by_id", "run", "worker", "id", unique=True),
    Index("attempts_by_status", "status"),
    sqlite_autoincrement=True,
)

series = Table(
    "series",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(Text, "scope"),
    *_required(Integer, "worker", "position"),
    *_required(BigInteger, "name_hash", "count", "non_finite", "superseded"),
    *_optional(BigInteger, "first_step", "last_step"),
    # `last` is NULL for a NaN, which SQLite cannot hold.
    *_optional(Double, "last", "last_time", "min", "max"),
    # The chunks from step `open_from` on are still to be folded, tails among them.
    *_optional(BigInteger, "open_from"),
    *_required(Integer, "tails", "tail_points"),
    # `starts` is JSON: the step of each attempt's first point.
    *_required(Text, "name", "starts"),
    # When a write last did more than append, and the lowest step that any such write has touched.
    *_optional(Double, "merged_time"),
    *_optional(BigInteger, "merged_from"),
    Index("series_by_name", "name_hash", "scope", "worker", "run", unique=True),
    Index("series_by_position", "run", "scope", "worker", "position"),
    sqlite_autoincrement=True,
)

# A series' shown points, in disjoint ranges of steps. A tail is a small chunk without summaries.
# The blobs go from small to large, because SQLite reads a row only as far as it must.
chunks = Table(
    "chunks",
    metadata,
    _owner("series", "series", primary_key=True),
    Column("first_step", BigInteger, primary_key=True),
    *_required(BigInteger, "last_step"),
    *_required(Integer, "count", "non_finite"),
    *_optional(Double, "min", "max"),
    *_optional(Integer, "coarse_shift", "medium_shift", "fine_shift"),
    *_optional(LargeBinary, "coarse", "medium", "fine"),
    *_required(LargeBinary, "data"),
)

superseded_chunks = Table(
    "superseded_chunks",
    metadata,
    _key(),
    _owner("series", "series"),
    *_required(BigInteger, "first_step", "last_step"),
    *_required(LargeBinary, "data"),
    Index("superseded_by_series", "series"),
)

tensors = Table(
    "tensors",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(Integer, "worker", "position"),
    *_required(Text, "kind", "name"),
    *_required(BigInteger, "name_hash"),
    Index("tensors_by_name", "run", "worker", "kind", "name_hash", unique=True),
)

# All tensors of one kind at one step. Folding copies them into tiles, and moves the histograms.
samples = Table(
    "samples",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(Integer, "worker"),
    *_required(Text, "kind"),
    *_required(BigInteger, "step", "attempt", "time"),
    *_required(Boolean, "folded"),
    *_required(LargeBinary, "stats"),
    *_optional(LargeBinary, "histograms"),
    Index("samples_by_step", "run", "worker", "kind", "step", "attempt", "time"),
    Index("samples_by_fold", "run", "folded", "worker", "kind"),
)

# One tensor at many steps.
tiles = Table(
    "tiles",
    metadata,
    _key(),
    _owner("tensor", "tensors"),
    *_required(BigInteger, "first_step", "last_step"),
    *_required(LargeBinary, "stats", "histograms"),
    Index("tiles_by_tensor", "tensor"),
)

# Tensors of one kind and step that still lack shards. The shards that have arrived are merged.
shards = Table(
    "shards",
    metadata,
    _owner("run", "runs", primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    *_required(Double, "time"),
    *_required(LargeBinary, "body"),
)

documents = Table(
    "documents",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(Integer, "worker"),
    *_required(Text, "type", "attempt", "name"),
    *_required(BigInteger, "name_hash", "step"),
    *_required(Double, "time"),
    *_required(LargeBinary, "body"),
    Index("documents_by_name", "run", "type", "worker", "name_hash"),
    sqlite_autoincrement=True,
)

# Source files and lists of packages. Equal ones are stored once, under their SHA-256.
contents = Table(
    "contents", metadata, Column("digest", Text, primary_key=True), *_required(LargeBinary, "body")
)

run_contents = Table(
    "run_contents",
    metadata,
    _owner("run", "runs", primary_key=True),
    Column("digest", Text, ForeignKey("contents.digest"), primary_key=True),
    Index("run_contents_by_digest", "digest"),
)

# The run that each project has pinned.
baselines = Table(
    "baselines",
    metadata,
    Column("project_hash", BigInteger, primary_key=True, autoincrement=False),
    _owner("run", "runs"),
    Index("baselines_by_run", "run"),
)

step_notes = Table(
    "step_notes",
    metadata,
    _key(),
    _owner("run", "runs"),
    *_required(BigInteger, "step"),
    *_required(Double, "time"),
    *_required(Text, "text"),
    *_optional(Text, "author"),
    Index("step_notes_by_run", "run"),
    sqlite_autoincrement=True,
)

saved_views = Table(
    "saved_views",
    metadata,
    _key(),
    *_required(BigInteger, "project_hash", "revision"),
    *_required(Boolean, "is_default"),
    *_required(Double, "updated"),
    *_optional(Text, "author"),
    *_required(Text, "project", "page", "name", "note", "query"),
    Index("saved_views_by_project", "project_hash"),
    # Links name a view by its key.
    sqlite_autoincrement=True,
)

webhooks = Table(
    "webhooks",
    metadata,
    Column("project_hash", BigInteger, primary_key=True, autoincrement=False),
    *_required(Text, "project", "url", "format"),
    *_optional(Text, "problem"),
)

# An outbox for the webhooks. `due` is NULL once an alert is delivered.
alerts = Table(
    "alerts",
    metadata,
    _key(),
    _owner("attempt", "attempts"),
    *_required(BigInteger, "name_hash"),
    *_required(Text, "event"),
    *_optional(Text, "finding"),
    *_required(Double, "time"),
    *_optional(Double, "due"),
    *_required(Integer, "tries"),
    # True in the copy for the project's webhook, and NULL in the one for the server's.
    *_optional(Boolean, "to_project"),
    Index("alerts_once", "attempt", "name_hash", unique=True),
    Index("alerts_by_due", "due"),
    # A receiver recognizes a repeated alert by this key, so a key must never be reused.
    sqlite_autoincrement=True,
)

leases = Table(
    "leases",
    metadata,
    Column("name", Text, primary_key=True),
    *_required(Text, "holder"),
    *_required(Double, "expires"),
)

# `projects` is JSON: a list, or null for all.
tokens = Table(
    "tokens",
    metadata,
    _key(),
    *_required(Text, "hash", "name", "role", "projects"),
    *_required(Double, "created"),
    *_optional(Double, "revoked"),
    Index("tokens_by_hash", "hash", unique=True),
)

sessions = Table(
    "sessions",
    metadata,
    Column("hash", Text, primary_key=True),
    _owner("token", "tokens"),
    *_required(Double, "expires"),
)
