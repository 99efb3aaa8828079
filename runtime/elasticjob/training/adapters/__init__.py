"""Each adapter shows the session where one kind of loop begins, updates the weights and ends a step."""
