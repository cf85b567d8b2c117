"""A store's files on disk: durable writes, the writer's lock, logs and I/O errors."""
