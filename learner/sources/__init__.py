"""Where the learner's batches come from: a copy of replay on its device, or the shards."""
