"""Predicts the error of a budget split, and chooses the split that minimises it. It uses only public inputs."""
