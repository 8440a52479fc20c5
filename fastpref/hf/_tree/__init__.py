"""The prefix tree, a model's pass over it, and the trials that find whether a model can make one."""
