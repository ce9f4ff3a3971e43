ALTER TABLE turns ADD followed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turns ADD caller TEXT
    AS (origin || '/' || substr(conversation, 1, instr(conversation, '/') - 1));
UPDATE turns SET followed = 1
WHERE number NOT IN (SELECT max(number) FROM turns GROUP BY origin, conversation, task);

CREATE INDEX ended_tasks ON turns (caller, changed_at) WHERE state IS NOT NULL AND NOT followed;
CREATE INDEX ended_tasks_by_state ON turns (caller, state, changed_at)
    WHERE state IS NOT NULL AND NOT followed;

CREATE TABLE task_counts (
    caller TEXT,
    span INTEGER,
    start INTEGER,
    state TEXT,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (caller, span, start, state)
) WITHOUT ROWID;
INSERT INTO task_counts
SELECT caller, span, CAST(changed_at AS INTEGER) / span * span, state, count(*)
FROM turns, (SELECT 60 AS span UNION SELECT 86400) WHERE state IS NOT NULL AND NOT followed
GROUP BY 1, 2, 3, 4;
