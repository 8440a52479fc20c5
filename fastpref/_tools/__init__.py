"""The `fastpref` command, and the benchmarks, checks and tiny models behind it."""
