"""Policy studies: scenarios, sweeps and replicates over any methods. They publish nothing."""
