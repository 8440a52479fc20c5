"""The cases, peers and measurements that `fastpref bench` shares with the pytest-benchmark suite."""
