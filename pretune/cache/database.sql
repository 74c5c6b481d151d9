-- recovery.py relies on the order of these statements, which gives each table its first page.
-- A forgotten target has no info. Its bans stay.
CREATE TABLE targets (id TEXT PRIMARY KEY, info BLOB);
-- `attached` and `has_baseline` stand apart from the data, so that the counts stay right if that is damaged.
CREATE TABLE records (target TEXT, key TEXT, attached TEXT, has_baseline INTEGER, data BLOB);
CREATE INDEX records_by_key ON records (target, key);
CREATE TABLE bans (target TEXT, key TEXT, ids TEXT, PRIMARY KEY (target, key));
CREATE TABLE attachments (digest TEXT PRIMARY KEY, uses INTEGER, data BLOB);
