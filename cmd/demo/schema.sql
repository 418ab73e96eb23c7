DO $$
BEGIN
  IF to_regclass('demo.signing_key') IS NOT NULL THEN
    RETURN;
  END IF;

  CREATE SCHEMA IF NOT EXISTS demo;

  CREATE TABLE demo.documents (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    workspace text   NOT NULL,
    app       text   NOT NULL,
    title     text   NOT NULL
  );
  CREATE INDEX ON demo.documents (workspace, app, id);

  -- One row, with which every instance signs and verifies credentials. Two
  -- random UUIDs hold 244 bits from the server's strong generator.
  CREATE TABLE demo.signing_key (secret bytea PRIMARY KEY);
  INSERT INTO demo.signing_key VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));
END
$$;
