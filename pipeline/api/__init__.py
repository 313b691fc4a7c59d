"""The public functions, which `pipeline` re-exports."""
