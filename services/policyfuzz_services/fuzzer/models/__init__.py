"""What the strategies learn: densities, networks, grids and running statistics."""
