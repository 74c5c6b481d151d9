-- A forgotten target has no info. Its bans stay.
CREATE TABLE targets (id TEXT PRIMARY KEY, info BLOB, records INTEGER DEFAULT 0, with_baseline INTEGER DEFAULT 0);
-- `attached` and `has_baseline` stand apart from the data, so that the counts stay right if that is damaged.
CREATE TABLE records (target TEXT, key TEXT, attached TEXT, has_baseline INTEGER, data BLOB);
CREATE INDEX records_by_key ON records (target, key);
CREATE TABLE bans (target TEXT, key TEXT, ids TEXT, PRIMARY KEY (target, key));
CREATE TABLE attachments (digest TEXT PRIMARY KEY, uses INTEGER, data BLOB);
-- Of the home's snapshot, and of each of its records, so that what is forgotten does not come back from it.
CREATE TABLE taken_in (fingerprint INTEGER PRIMARY KEY);
PRAGMA user_version = 1;
