"""Choosing a layout: predict it with no GPU, rehearse one rank on one GPU, or profile it for real."""
