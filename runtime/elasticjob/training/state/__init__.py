"""What a training must remember, and how it is taken as of the last finished step."""
