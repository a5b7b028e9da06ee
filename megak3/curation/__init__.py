"""What `megak3 curate` does: filters, deduplication, decontamination and a split that copies do not cross."""

__all__: list[str] = []
