"""One per job: holds the c10d store and decides who is in each round."""
