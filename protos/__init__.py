"""What passes between the roles: messages, their NumPy types, and the codec."""
