"""What every package needs: errors, pip hints, references to user code, and setting types."""
