"""Workers, checkpoints, progress, memory limits and durable writes."""
