"""Messages, their wire form, the channel and credentials. May import `tensors`."""
