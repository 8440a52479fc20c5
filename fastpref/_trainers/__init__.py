"""What the trainer adapters share."""
