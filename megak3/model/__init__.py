"""K3, composed from the layers."""
