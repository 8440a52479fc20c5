"""The choice of schedule, and the operators that give each schedule its gradient."""
