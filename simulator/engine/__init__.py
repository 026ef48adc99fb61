"""Times a plan: the event simulation, the one-pass scorer, and the timelines that they give."""
