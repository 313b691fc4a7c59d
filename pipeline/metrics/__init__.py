"""Metrics of accuracy and disclosure risk. They depend on the true counts, so all are confidential."""
