"""From a batch of records to a delta: fields, segments and rejects."""
