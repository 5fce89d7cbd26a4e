"""Every limit on what comes in and goes out; ``docs/limits.md`` says what happens past each.

The listener checks those on values before it journals, and the server checks them again.
"""

# A value or report.
ID_LENGTH = 128
NAME_LENGTH = 1024
TEXT_LENGTH = 65_536
MAX_STEP = 2**63 - 1
MAX_TIME = 2**36
MAX_WORKER = 2**20
CONFIG_DEPTH = 32
HISTOGRAM_BINS = 2048
STATISTIC_NAME_LENGTH = 40
MEDIA_BYTES = IMAGE_BYTES = 8 << 20
"""The encoded images, sounds and videos of one item. In base64 they still fit in one report."""
LIST_ITEMS = 256
"""Images, sounds or videos that are logged as one list."""
VECTOR_LENGTH = 1000
TABLE_ROWS = 50_000
TABLE_COLUMNS = 200
TABLE_CELLS = 200_000
TABLE_FILES = 2000
TABLE_TEXT_BYTES = 5 << 20
"""A table's names, captions, texts and numbers, as JSON."""
USER_ALERTS = 100
"""Per listener."""
EMBEDDING_POINTS = 20_000
LABEL_LENGTH = 100
MAP_CHANNELS = 64
MAP_SIDE = 64
MAX_NODES = 20_000
GRAPH_DEPTH = 100
MAX_PROFILE_STEPS = 1000
SOURCE_FILES = 200
SOURCE_FILE_BYTES = 256 << 10
PACKAGES = 2000
FINGERPRINT_TENSORS = 256
FINGERPRINT_ROWS = 128
RECORD_BYTES = 16 << 20
"""One report, as JSON."""
UNKNOWN_DEPTH = 150
"""Levels of nesting in a report that has unknown parts. An archive adds a few, and 200 parse."""

# A request.
URL_LENGTH = 65_535
"""This is the HTTP parser's own limit."""
HEADER_BYTES = 1 << 20
BODY_BYTES = 32 << 20
"""Both before and after decompression."""
BODY_VALUES = 4_000_000
BODY_KEYS = 1_000_000
BODY_CONTAINERS = 500_000
"""These three bound memory: once parsed, a body of tiny items takes a hundred times its size."""
BATCH_REPORTS = 10_000
BATCH_ATTEMPTS = 2000
"""Each attempt costs several queries, and other writers wait meanwhile."""
BODY_PAUSE_SECONDS = 30

# A run.
METRICS = 50_000
"""Per worker. System figures are counted separately."""
TENSORS = 100_000
"""Per worker and kind."""
STATISTICS = 32
"""Extra per-layer statistics, per worker and kind."""
ATTEMPTS = 50_000
"""For all workers together."""
LOOPS = 1000
"""Loop reports per attempt: one for the start, and one for each rollback."""
TAGS = 100
CONFIG_BYTES = 1 << 20
STEP_NOTES = 500
NOTE_LENGTH = 500
"""Of a note on a step, or on a saved view."""

# A project.
SAVED_VIEWS = 200
VIEW_QUERY_LENGTH = 32_768

# A query.
QUERY_POINTS = 100_000
QUERY_RUNS = 200
QUERY_CURVES = 4096
ANSWER_VALUES = 5_000_000
"""In an answer that is not streamed: curves, a tensor's histograms, or a grid."""

# An archive.
ARCHIVE_BYTES = 16 << 30
ARCHIVE_UNPACKED_BYTES = 256 << 30
ARCHIVE_INDEX_BYTES = 32 << 20
"""The ZIP file's list of members, which is read whole. It has room for some 300,000 runs."""
BLOCK_BYTES = 128 << 20
"""A line of an archive, and a block of points or tensor statistics once it is unpacked."""

# A file that is imported.
LINE_LENGTH = 4 << 20
DOCUMENT_BYTES = 256 << 20
DOCUMENT_CONTAINERS = 4_000_000
EVENT_BYTES = 256 << 20
EVENT_VALUES = 1 << 20

# A server process, at one time.
OPEN_READS = 256
OPEN_WRITES = 2048
"""The ranks of a large job all start at once. Those that are turned away would only come back."""
OPEN_STREAMS = 256
OPEN_ARCHIVES = 2
HELD_BYTES = 96 << 20
"""For all request bodies together. The largest body always fits, compressed and decompressed."""
TURN_SECONDS = 10
