"""Long documents that end with questions about what lies far back in them, to train on and to probe with."""
