-- Moves checked entries from the intake stream to the backlog, or to the dead letters.
-- Takes   role; fingerprint, max_seq_len: of the model that they were checked against
--         entries, each a map with `entry` (its stream id), `id`, and one of:
--           cancel
--           channel, digest, body, priority, tenant, allotted_ms, slots, open_sequences,
--             prompt_tokens, encoder_tokens, output_tokens, reserved_tokens, checkpoints (a valid request)
--             and optionally context_unless_cached, or the ticket of an offer
--             and optionally adapter: the digest of one that is stored
--           channel, digest, error: {code, message}, excerpt    (an invalid one)
--         last_line: optional; the one that last had a turn to overtake
-- Returns [[[stream id, [field, value, ...]], ...], the line that had the last turn]: later entries
--         that outrank one of these, or else, given a last line, some of other tenants

if not serves_queues_model() then return {{}, ''} end
local reply, priority = admit()
announce_backlog(priority)
return reply
