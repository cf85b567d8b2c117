"""What a sweep needs to go on from earlier work: its own, another shard's, or a shorter one's."""
