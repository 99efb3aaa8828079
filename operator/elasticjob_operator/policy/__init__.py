"""Pure decisions: a job, what is seen of it and the time go in, and a plan comes out."""
