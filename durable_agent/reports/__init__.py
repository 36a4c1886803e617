"""What the admin and the commands both show."""
