"""What people do with finished output."""
