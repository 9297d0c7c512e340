"""The journal's tables in SQLite's dialect, and the migrations that upgrade older journals."""

from collections.abc import Sequence

from covey.types.errors import JournalError

# Append only: a journal of format N has had the first N of these applied. Bump the format, with an
# empty migration if need be, whenever an older covey could misread what a newer one writes.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        # `runs` and `approvals` index the events, and hold the inbox: `cancel` and `answer`.
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            agent TEXT NOT NULL,
            user TEXT,
            session TEXT,
            labels TEXT NOT NULL,
            title TEXT NOT NULL,
            status TEXT NOT NULL,
            parent TEXT,
            usage TEXT,
            held TEXT,
            created REAL NOT NULL,
            updated REAL NOT NULL,
            seq INTEGER NOT NULL,
            owner TEXT,
            served INTEGER NOT NULL DEFAULT 0,
            ticket INTEGER,
            cancel TEXT,
            head BLOB NOT NULL
        )""",
        "CREATE INDEX runs_by_session ON runs (session, user) WHERE session IS NOT NULL",
        "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX runs_by_status ON runs (status)",
        "CREATE INDEX runs_to_cancel ON runs (owner) WHERE cancel IS NOT NULL",
        """CREATE TABLE events (
            run INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            at REAL NOT NULL,
            type TEXT NOT NULL,
            step TEXT NOT NULL,
            data TEXT NOT NULL,
            tag BLOB NOT NULL,
            PRIMARY KEY (run, seq)
        ) WITHOUT ROWID""",
        "CREATE TABLE texts (hash TEXT PRIMARY KEY, body TEXT NOT NULL)",
        """CREATE TABLE text_uses (
            run INTEGER NOT NULL,
            hash TEXT NOT NULL,
            PRIMARY KEY (run, hash)
        ) WITHOUT ROWID""",
        """CREATE TABLE approvals (
            id TEXT PRIMARY KEY,
            run INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            open INTEGER NOT NULL,
            expires_at REAL,
            answer TEXT
        )""",
        "CREATE INDEX approvals_by_run ON approvals (run)",
        "CREATE INDEX approvals_open ON approvals (answer) WHERE open = 1",
        """CREATE TABLE spend (
            run INTEGER NOT NULL,
            agent TEXT NOT NULL,
            model TEXT NOT NULL,
            input_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL,
            cost_usd REAL,
            saved_usd REAL,
            PRIMARY KEY (run, agent, model)
        ) WITHOUT ROWID""",
        "CREATE TABLE keys (salt BLOB NOT NULL, wrapped BLOB NOT NULL)",
        """CREATE TABLE grants (
            id TEXT PRIMARY KEY,
            run INTEGER NOT NULL,
            terms TEXT NOT NULL,
            signature BLOB
        )""",
        "CREATE INDEX grants_by_run ON grants (run)",
        "CREATE TABLE rate_uses (rate TEXT NOT NULL, until REAL NOT NULL)",
        "CREATE INDEX rate_uses_by_rate ON rate_uses (rate, until)",
        """CREATE TABLE receipts (
            run INTEGER NOT NULL,
            id TEXT NOT NULL,
            result TEXT NOT NULL,
            PRIMARY KEY (run, id)
        )""",
        """CREATE TABLE boards (
            board TEXT PRIMARY KEY,
            floor INTEGER NOT NULL DEFAULT 0,
            paused INTEGER NOT NULL DEFAULT 0,
            throttle REAL,
            written_at REAL NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE board_entries (
            board TEXT NOT NULL,
            key TEXT NOT NULL,
            version INTEGER NOT NULL,
            expires_at REAL,
            entry TEXT NOT NULL,
            PRIMARY KEY (board, key)
        )""",
        "CREATE INDEX board_expiry ON board_entries (board, expires_at)"
        " WHERE expires_at IS NOT NULL",
        """CREATE TABLE memories (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            user TEXT NOT NULL,
            key TEXT NOT NULL,
            value TEXT NOT NULL,
            UNIQUE (user, key)
        )""",
        "CREATE INDEX memories_in_order ON memories (user, number)",
        """CREATE TABLE memory_vectors (
            entry INTEGER NOT NULL,
            embedder TEXT NOT NULL,
            vectors TEXT NOT NULL,
            PRIMARY KEY (entry, embedder)
        )""",
        "CREATE TABLE memory_removals (number INTEGER PRIMARY KEY, entry INTEGER NOT NULL)",
    ),
    (
        "DROP INDEX approvals_open",
        "CREATE INDEX approvals_open ON approvals (run, seq) WHERE open = 1",
        "CREATE INDEX approvals_answered ON approvals (run) WHERE open = 1 AND answer IS NOT NULL",
        "CREATE INDEX approvals_expiring ON approvals (expires_at) WHERE open = 1",
        "DROP INDEX runs_by_parent",
        "CREATE INDEX runs_by_parent ON runs (parent, number) WHERE parent IS NOT NULL",
        # An inbox item: a child run has continued after a wait.
        "ALTER TABLE runs ADD nudged INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX runs_nudged ON runs (number) WHERE nudged = 1 AND status = 'waiting'",
        # While a run is queued for the cluster: when to notify it again, and whether with --yes.
        "ALTER TABLE runs ADD queued REAL",
        "ALTER TABLE runs ADD yes INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX runs_queued ON runs (queued) WHERE queued IS NOT NULL",
        """CREATE TABLE accounts (
            id TEXT PRIMARY KEY,
            run TEXT NOT NULL,
            budget TEXT NOT NULL,
            used TEXT NOT NULL,
            ran_out INTEGER NOT NULL DEFAULT 0
        ) WITHOUT ROWID""",
        "CREATE INDEX accounts_by_run ON accounts (run)",
        """CREATE TABLE holds (
            account TEXT NOT NULL,
            call TEXT NOT NULL,
            process TEXT NOT NULL,
            tokens INTEGER NOT NULL,
            usd TEXT NOT NULL,
            PRIMARY KEY (account, call)
        ) WITHOUT ROWID""",
        """CREATE TABLE pools (
            pool TEXT PRIMARY KEY,
            size INTEGER NOT NULL,
            changed REAL NOT NULL,
            wary INTEGER NOT NULL
        ) WITHOUT ROWID""",
        """CREATE TABLE pool_shares (
            pool TEXT NOT NULL,
            holder TEXT NOT NULL,
            seats INTEGER NOT NULL,
            running INTEGER NOT NULL,
            waiting INTEGER NOT NULL,
            PRIMARY KEY (pool, holder)
        ) WITHOUT ROWID""",
    ),
    # From this format on, cells that hold a secret are encrypted.
    (
        """CREATE TABLE key_changes (
            run INTEGER PRIMARY KEY,
            seq INTEGER NOT NULL,
            head BLOB NOT NULL,
            digest BLOB NOT NULL,
            signature BLOB NOT NULL
        )""",
        "ALTER TABLE approvals ADD question_signature BLOB",
        "ALTER TABLE approvals ADD signature BLOB",
        "ALTER TABLE receipts ADD signature BLOB",
        "ALTER TABLE board_entries ADD signature BLOB",
        "ALTER TABLE memories ADD signature BLOB",
        # Set when the run's last owner found it damaged, so that workers leave it alone.
        "ALTER TABLE runs ADD damaged INTEGER NOT NULL DEFAULT 0",
    ),
    (
        # `approvals` now indexes every kind of wait. It keeps its name, which signatures include.
        "ALTER TABLE approvals ADD kind TEXT NOT NULL DEFAULT 'approval'",
        "ALTER TABLE approvals ADD answered_at REAL",
        # For a signal: its name, and the run that it is sent to.
        "ALTER TABLE approvals ADD name TEXT",
        "ALTER TABLE approvals ADD root_run INTEGER",
        # Each of these fits only its own query. Otherwise SQLite would scan every sleeping run.
        "DROP INDEX approvals_open",
        "CREATE INDEX approvals_open ON approvals (run, seq) WHERE open = 1 AND kind = 'approval'",
        "DROP INDEX approvals_expiring",
        "CREATE INDEX approvals_expiring ON approvals (expires_at)"
        " WHERE open = 1 AND expires_at IS NOT NULL",
        "DROP INDEX runs_nudged",
        "CREATE INDEX runs_nudged ON runs (nudged, status) WHERE nudged = 1",
        "CREATE INDEX approvals_for_signals ON approvals (root_run, name)"
        " WHERE open = 1 AND root_run IS NOT NULL",
        """CREATE TABLE signals (
            run INTEGER NOT NULL,
            id TEXT NOT NULL,
            position INTEGER NOT NULL,
            name TEXT NOT NULL,
            sent_at REAL NOT NULL,
            wait TEXT,
            content TEXT NOT NULL,
            signature BLOB,
            PRIMARY KEY (run, id)
        )""",
        "CREATE INDEX signals_in_order ON signals (run, position)",
        "CREATE INDEX signals_unused ON signals (name, run, position) WHERE wait IS NULL",
        "CREATE INDEX signals_by_wait ON signals (wait) WHERE wait IS NOT NULL",
        # Neither of these two refers to a run, so a purge gives no money back.
        """CREATE TABLE daily_spend (
            day INTEGER NOT NULL,
            user TEXT NOT NULL,
            agent TEXT NOT NULL,
            input_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            cost_usd REAL,
            PRIMARY KEY (day, user, agent)
        )""",
        """CREATE TABLE charges (
            account TEXT NOT NULL,
            until INTEGER NOT NULL,
            tokens INTEGER NOT NULL,
            nano_usd INTEGER NOT NULL,
            PRIMARY KEY (account, until)
        ) WITHOUT ROWID""",
        "CREATE INDEX charges_expiring ON charges (until)",
        "CREATE TABLE watchers (token TEXT PRIMARY KEY)",
        """CREATE TABLE schedules (
            name TEXT PRIMARY KEY,
            rule TEXT NOT NULL,
            handled_until REAL NOT NULL,
            last_due REAL,
            last_run TEXT,
            skipped_due REAL
        )""",
        """CREATE TABLE notifications (
            run INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            target TEXT NOT NULL,
            due REAL NOT NULL,
            attempts INTEGER NOT NULL DEFAULT 0,
            PRIMARY KEY (run, seq, target)
        )""",
        "CREATE INDEX notifications_due ON notifications (target, due)",
        "ALTER TABLE memories ADD taint TEXT",
        # A file has a row for each run that changed it. A pending row lasts while a command runs.
        """CREATE TABLE file_taints (
            id TEXT NOT NULL,
            writer TEXT NOT NULL,
            run TEXT,
            is_pending INTEGER NOT NULL,
            name TEXT NOT NULL,
            taint TEXT,
            PRIMARY KEY (id, writer)
        )""",
        "CREATE INDEX file_taints_by_run ON file_taints (run)",
        """CREATE TABLE readers (
            run INTEGER NOT NULL,
            name TEXT NOT NULL,
            PRIMARY KEY (run, name)
        ) WITHOUT ROWID""",
        "CREATE INDEX readers_by_name ON readers (name)",
        """CREATE TABLE documents (
            id TEXT PRIMARY KEY,
            collection TEXT NOT NULL,
            passages INTEGER NOT NULL
        ) WITHOUT ROWID""",
        """CREATE TABLE passages (
            document TEXT NOT NULL,
            number INTEGER NOT NULL,
            content TEXT NOT NULL,
            signature BLOB NOT NULL,
            PRIMARY KEY (document, number)
        )""",
        """CREATE TABLE passage_vectors (
            document TEXT NOT NULL,
            embedder TEXT NOT NULL,
            number INTEGER NOT NULL,
            vectors TEXT NOT NULL,
            PRIMARY KEY (document, embedder, number)
        )""",
        "CREATE TABLE feedback (run INTEGER PRIMARY KEY, content TEXT NOT NULL)",
    ),
    # From this format on, events refer to shared values and to blocks of blocks.
    (
        """CREATE TABLE text_parts (
            hash TEXT NOT NULL,
            part TEXT NOT NULL,
            PRIMARY KEY (hash, part)
        ) WITHOUT ROWID""",
        "CREATE INDEX runs_by_ticket ON runs (session, ticket) WHERE session IS NOT NULL",
        "CREATE INDEX runs_open_in_session ON runs (session, user)"
        " WHERE session IS NOT NULL AND status != 'completed'",
        # Set for good once the run is sent a signal, which may be a steering message.
        "ALTER TABLE runs ADD signalled INTEGER NOT NULL DEFAULT 0",
        "UPDATE runs SET signalled = 1 WHERE number IN (SELECT run FROM signals)",
        "CREATE INDEX signals_by_id ON signals (id)",
        # Apart from `runs`, whose row is rewritten at each commit. Older runs have only a title.
        "CREATE TABLE search_texts (run INTEGER PRIMARY KEY, content TEXT NOT NULL)",
        "ALTER TABLE runs ADD forked_from TEXT",
        "CREATE INDEX runs_by_source ON runs (forked_from) WHERE forked_from IS NOT NULL",
    ),
)
FORMAT = len(MIGRATIONS)
FIRST_WITH_SIGNED_CELLS = 3

# The columns that an encrypted journal encrypts. `SEALED` lists content, each with the columns that
# identify its row, to which it is bound. `SEALED_NAMES` lists names that queries look up.
SEALED = (
    ("events", "step", ("run", "seq")),
    ("events", "data", ("run", "seq")),
    ("texts", "body", ("hash",)),
    ("runs", "labels", ("id",)),
    ("runs", "title", ("id",)),
    ("runs", "cancel", ("id",)),
    ("approvals", "answer", ("id",)),
    ("signals", "content", ("run", "id")),
    ("grants", "terms", ("id",)),
    ("feedback", "content", ("run",)),
    ("search_texts", "content", ("run",)),
    ("receipts", "result", ("run", "id")),
    ("board_entries", "entry", ("board", "key")),
    ("memories", "value", ("user", "key")),
    ("memories", "taint", ("user", "key")),
    *(("file_taints", column, ("id",)) for column in ("name", "taint")),
    ("passages", "content", ("document", "number")),
    ("passage_vectors", "vectors", ("document", "number", "embedder")),
    ("memory_vectors", "vectors", ("entry", "embedder")),
)
SEALED_NAMES = (
    *(("runs", column) for column in ("agent", "user", "session")),
    *((table, "hash") for table in ("texts", "text_uses", "text_parts")),
    ("text_parts", "part"),
    *(("spend", column) for column in ("agent", "model")),
    *((table, "name") for table in ("approvals", "signals")),
    *(("daily_spend", column) for column in ("user", "agent")),
    ("boards", "board"),
    *(("board_entries", column) for column in ("board", "key")),
    *(("memories", column) for column in ("user", "key")),
    *((table, "embedder") for table in ("memory_vectors", "passage_vectors")),
    ("documents", "collection"),
    *((table, "pool") for table in ("pools", "pool_shares")),
)


def require_readable(journal: str, version: int, newest: int = FORMAT) -> None:
    if version > newest:
        raise JournalError(
            f"{journal} was written by a newer covey: its format is {version}, and this one reads "
            f"up to {newest}. Upgrade covey. It was not changed."
        )
