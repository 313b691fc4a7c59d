"""`inference_advantage`: a simulated attribute inference attack, scored against a release without its targets."""
