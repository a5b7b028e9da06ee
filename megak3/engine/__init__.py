"""The trainer. It gets a model builder, a feed and an objective, and knows nothing of K3 or of any loss."""
