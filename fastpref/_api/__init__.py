"""The public functions on hidden states. Arguments are checked here, once."""
