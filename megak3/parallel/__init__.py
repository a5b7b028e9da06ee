"""The five parallel axes, and the sharding record that they all read."""

from megak3.parallel.group import Group
from megak3.parallel.layout import Layout
from megak3.parallel.mesh import Mesh

__all__ = ["Group", "Layout", "Mesh"]
