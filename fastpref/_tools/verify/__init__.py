"""What `fastpref verify` and the tests compare, and how closely."""
