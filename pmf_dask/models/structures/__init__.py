"""How one row of each mode makes a cell's signal: CP, Tucker or a tensor train."""
