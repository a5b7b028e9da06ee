"""One public function per op, each with a plain-torch reference and a fused GPU path.

Import an op from its own module. Nothing here knows of process groups.
"""
