ALTER TABLE sam_turns ADD followed boolean NOT NULL DEFAULT false;
UPDATE sam_turns t SET followed = true WHERE EXISTS (
    SELECT FROM sam_turns
    WHERE task = t.task AND caller = t.caller AND conversation = t.conversation AND number > t.number
);

DROP INDEX sam_turns_by_caller;
CREATE INDEX sam_turns_by_caller ON sam_turns (caller, changed_at, number);
CREATE INDEX sam_turns_by_state ON sam_turns (caller, state, changed_at, number)
    WHERE state IS NOT NULL AND NOT followed;

CREATE TABLE sam_task_counts (
    caller bytea,
    span integer,
    start bigint,
    state text,
    number bigint GENERATED ALWAYS AS IDENTITY,
    tasks bigint NOT NULL,
    PRIMARY KEY (caller, span, start, state, number)
);
INSERT INTO sam_task_counts (caller, span, start, state, tasks)
SELECT sha256(convert_to(caller, 'UTF8')), span, floor(changed_at)::bigint / span * span, state,
    count(*)
FROM sam_turns, unnest(ARRAY[86400, 60]) span WHERE state IS NOT NULL AND NOT followed
GROUP BY 1, 2, 3, 4;

-- Every outcome now writes to this table, so each role that can store one needs the right to.
DO $$
DECLARE
    _role text;
BEGIN
    FOR _role IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'sam_turns'::regclass AND privilege_type = 'UPDATE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON sam_task_counts TO ' || _role;
    END LOOP;
END $$;
