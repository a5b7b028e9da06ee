"""megak3: a training engine for Kimi K3."""
