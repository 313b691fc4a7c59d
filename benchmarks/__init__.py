"""Speed and accuracy benchmarks, each with a baseline measured in the same run."""
