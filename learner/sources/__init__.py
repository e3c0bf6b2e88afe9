"""Where batches come from: a copy of the replay buffer on the learner's device, or the shards."""
