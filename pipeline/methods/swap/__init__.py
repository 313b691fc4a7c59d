"""Targeted record swapping: at-risk households exchange their geography with similar households nearby."""
