"""What each job, transfer and collective costs in time and memory."""
